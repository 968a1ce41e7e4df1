import pytest
import torch

from moedist import RouterConfig
from moedist.router import route
from moedist.router.gate.function import apply_gate
from moedist.router.gate.gemm import gate_gemm
from tests.sides import all_same, same_bytes, within

RULES = [RouterConfig(use_pre_softmax=True), RouterConfig(score_function="sigmoid", num_groups=3, group_topk=2)]


def leaves(device, *leading):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((*leading, 16), (12, 16), (12,))]


@pytest.mark.parametrize("rule", RULES, ids=["softmax", "groups"])
@pytest.mark.parametrize("uses", [(True, False), (False, True), (True, True)], ids=["weights", "logits", "both"])
def test_it_is_a_linear_layer_and_route(uses, rule, device):
    inputs = x, weight, bias = leaves(device, 2, 5)
    weights, bitmap, logits = apply_gate(*inputs, None, None, None, 3, rule._text)
    plain = x.flatten(0, 1) @ weight.T + bias
    own = gate_gemm(x.detach().flatten(0, 1), weight.detach().T, torch.float32, "logits") + bias
    assert within(2e-7, [own], [plain])
    routing = route(own.detach() + (plain - plain.detach()), 3, rule)  # the gate's own bits, with torch's derivative
    assert all_same([weights, bitmap, logits], [routing.weights, routing.bitmap, own])
    factors = torch.randn_like(weights), torch.randn_like(logits)
    got, want = (
        torch.autograd.grad(
            sum((out * f).sum() for out, f, used in zip(side, factors, uses, strict=True) if used), inputs
        )
        for side in ((weights, logits), (routing.weights, plain))
    )
    assert within(1e-6, got, want)


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("rule", RULES, ids=["softmax", "groups"])
def test_masked_tokens_may_hold_nan_and_go_nowhere(rule, replayed, device):
    inputs, mask = leaves(device, 9), torch.arange(9, device=device) % 3 != 1
    x, weight, bias = inputs
    x.data[~mask] = torch.nan
    replay = route(torch.randn(9, 12, device=device), 3).bitmap if replayed else None
    got = apply_gate(*inputs, mask, None, replay, 3, rule._text)
    want = apply_gate(x[mask], weight, bias, None, None, replay[mask] if replayed else None, 3, rule._text)
    assert not got[0][~mask].any() and not got[1][~mask].any() and same_bytes(got[1][mask], want[1])
    d_weights = torch.randn(9, 3, device=device).masked_fill(~mask[:, None], torch.nan)
    gradients = torch.autograd.grad(got[0], inputs, d_weights), torch.autograd.grad(want[0], inputs, d_weights[mask])
    assert within(1e-6, [got[0][mask], *gradients[0]], [want[0], *gradients[1]])
