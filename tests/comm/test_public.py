"""`dispatch` and `combine` around a caller's own experts."""

import pytest
import torch
import torch.distributed as dist

from moedist.comm import combine, dispatch
from moedist.router import Routing, route
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, error, within

EXPERTS, HIDDEN = 12, 37
# Tokens on each rank, and the experts that they may choose.
BATCHES = [([50, 0, 7, 21], EXPERTS), ([9, 4, 0, 30], 3), ([0, 0, 0, 0], EXPERTS)]


def problem(counts, chosen, device=BEST_DEVICE):
    torch.manual_seed(0)
    x, dy, logits = (torch.randn(sum(counts), width).to(device) for width in (HIDDEN, HIDDEN, EXPERTS))
    logits[:, chosen:] -= 100
    return x, logits, torch.randn(EXPERTS, HIDDEN, HIDDEN).to(device) / 6, dy


def layer(x, logits, matrices, group, weigh=True):
    """It skips experts without tokens, so that on an idle rank the outputs depend on nothing."""
    got = dispatch(x, route(logits, 3), group)
    runs = zip(got.experts, got.tokens.tensor_split(got.offsets[:-1].tolist()), strict=True)
    outputs = torch.cat([x.new_empty(0, HIDDEN), *(run.tanh() @ matrices[e] for e, run in runs if len(run))])
    return combine(outputs if weigh else outputs * got.weights[:, None], got, weigh=weigh)


def dense(x, logits, matrices):
    top, index = logits.topk(3)
    return torch.einsum("tk,ti,tkio->to", top.softmax(1), x.tanh(), matrices[index])


def differentiated(function, x, logits, matrices, dy, *args, needs=(True, True, True)):
    inputs = [tensor.clone().requires_grad_(need) for tensor, need in zip((x, logits, matrices), needs, strict=True)]
    (y := function(*inputs, *args)).backward(dy)
    return [y.detach(), *(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs)]


@pytest.mark.parametrize("weigh", [True, False])
def test_on_one_rank(weigh, device):
    inputs = problem([40], EXPERTS, device)
    want = differentiated(dense, *(tensor.double() for tensor in inputs))
    assert within(1e-5, differentiated(layer, *inputs, None, weigh), want)


def on_each_rank(mesh):
    rank, runs = dist.get_rank(), []
    for counts, chosen in BATCHES:
        x, logits, matrices, dy = problem(counts, chosen)
        x, logits, dy = (tensor.split(counts)[rank] for tensor in (x, logits, dy))
        for needs in ((True, True, True), (False, False, True), (rank == 0, False, False)):
            runs.append(differentiated(layer, x, logits, matrices, dy, mesh.get_group(), needs=needs))
    with pytest.raises(ValueError, match=r"x's width is \[37, 37, 37, 36\]"):
        dispatch(x[:, : 36 if rank == 3 else None], route(logits, 3), mesh.get_group())
    with pytest.raises(ValueError, match="num_experts=10 must be a multiple of 4"):
        dispatch(x, route(logits[:, :10], 3), mesh.get_group())
    return runs


def test_ranks_that_are_idle_or_need_no_gradient_still_give_the_results_of_one_process():
    by_rank = on_ranks(4, on_each_rank)
    for number, (counts, chosen) in enumerate(BATCHES):
        want = differentiated(dense, *(tensor.double() for tensor in problem(counts, chosen)))
        full, experts_only, first_only = (
            list(zip(*(r[3 * number + i] for r in by_rank), strict=True)) for i in range(3)
        )
        assert within(1e-5, [*map(torch.cat, full[:3]), sum(full[3])], want)
        assert error(sum(experts_only[3]), want[3]) < 1e-5
        assert error(first_only[1][0], want[1][: counts[0]]) < 1e-5


def test_leading_dimensions_dtypes_and_tokens_that_go_nowhere():
    x = torch.randn(2, 3, 8, device=BEST_DEVICE).bfloat16()
    index = torch.tensor([[0, 2], [-1, -1], [2, 1]], device=BEST_DEVICE).repeat(2, 1)
    got = dispatch(x, Routing.from_indices(index, torch.full_like(index, 0.5, dtype=torch.float32), 4), None)
    assert (got.offsets.tolist(), got.experts) == ([2, 4, 8, 8], range(4))
    assert torch.equal(got.tokens, x.flatten(0, 1)[[0, 3, 2, 5, 0, 2, 3, 5]])
    y = combine(got.tokens.float(), got)
    assert y.dtype == x.dtype and torch.equal(y, x * torch.tensor([[1], [0], [1]], device=BEST_DEVICE))


def test_bad_arguments_are_refused():
    x, logits, *_ = problem([5], EXPERTS)
    routing = route(logits, 3)
    got = dispatch(x, routing, None)
    for call, message in (
        (lambda: dispatch(x, routing, "world"), "ProcessGroup"),
        (lambda: dispatch(x, routing.bitmap, None), "must be a moedist.router.Routing"),
        (lambda: dispatch(x[1:], routing, None), "bitmap is"),
        (lambda: dispatch(x.double(), routing, None), "x.dtype"),
        (lambda: dispatch(x[:, :0], routing, None), "H above 0"),
        (lambda: combine(got.tokens[1:], got), r"must be \(15, 37\)"),
        (lambda: combine(got.tokens.long(), got), "outputs.dtype"),
        (lambda: combine(got.tokens, routing), "what dispatch returned"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
