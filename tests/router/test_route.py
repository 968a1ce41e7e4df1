import pytest
import torch

from moedist import RouterConfig
from moedist.router import Routing, route
from moedist.router.routing import unpack_bits
from moedist.router.topk import top_k_backward, top_k_forward
from tests import golden
from tests.sides import error, kernel_and_twin


def chosen(routing):
    return [row.nonzero().flatten().tolist() for row in unpack_bits(routing.bitmap, routing.num_experts)]


@golden.cases("router", lambda case: case["kind"] == "topk" and case["args"]["score_function"] == "softmax")
def test_matches_megatron(case, device):
    want, args = golden.load(case, device), case["args"]
    config = RouterConfig(
        use_pre_softmax=args["use_pre_softmax"],
        scaling_factor=args["scaling_factor"] or 1,
        num_groups=args["num_groups"],
        group_topk=args["group_topk"],
    )
    logits, where = want["logits"].requires_grad_(), want["routing_map"].bool()
    routing = route(logits, args["topk"], config)
    routing.weights.backward(want["grad_probs"][where].view_as(routing.weights))
    assert torch.equal(routing.bitmap, want["bitmap"].view_as(routing.bitmap))
    torch.testing.assert_close(routing.weights.flatten(), want["probs"][where], rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(logits.grad, want["grad_logits"], rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (256, 8), (2048, 32)])
def test_kernel_matches_twin_on_bf16_logits_full_of_ties(experts, top_k):
    logits = (torch.randn(5, experts) * 4).round().bfloat16() / 4
    got, want = kernel_and_twin(top_k_forward, logits, top_k, RouterConfig())
    assert torch.equal(got[0], want[0])
    assert error(got[1], want[1]) < 1e-6
    got, want = kernel_and_twin(top_k_backward, logits.float(), want[0], torch.randn(5, top_k), RouterConfig())
    assert error(got, want) < 1e-5


def test_ties_go_to_the_lowest_index(device):
    logits = torch.tensor([[1, 1, 1, 1, 1], [-0.0, -1, 0, -0.0, 0], [0, 2, 1, 2, 2]], device=device)
    assert chosen(route(logits, 2)) == [[0, 1], [0, 2], [1, 3]]


@pytest.mark.parametrize("config", [RouterConfig(), RouterConfig(num_groups=3, group_topk=2)])
def test_rows_that_are_not_finite_set_k_bits_and_spoil_no_other_row(config, device):
    logits = torch.randn(5, 12, device=device)
    logits[0], logits[1], logits[2], logits[3, 7] = torch.nan, torch.inf, -torch.inf, torch.nan
    routing = route(logits, 4, config)
    assert [len(row) for row in chosen(routing)] == [4] * 5
    assert routing.weights[3].isnan().all()
    assert torch.equal(routing.weights[4:], route(logits[4:], 4, config).weights)


def test_no_tokens(device):
    logits = torch.empty(0, 9, device=device, requires_grad=True)
    routing = route(logits, 3)
    routing.weights.sum().backward()
    assert (routing.bitmap.shape, routing.weights.shape, logits.grad.shape) == ((0, 2), (0, 3), (0, 9))


def test_indices_are_sorted_merged_and_skipped():
    index = torch.tensor([[9, 2, 10, 9], [-1, 99, -100, 10], [7, 7, 7, 0]])
    weights = torch.tensor([[1, 2, torch.nan, 4], [1, 1, 1, 1], [1, 2, 3, 4]], requires_grad=True)
    routing = Routing.from_indices(index, weights, 10)
    assert routing.bitmap.tolist() == [[0b100, 0b10], [0, 0], [0b10000001, 0]]
    assert routing.weights.tolist() == [[2, 5, 0, 0], [0, 0, 0, 0], [4, 6, 0, 0]]
    routing.weights.backward(torch.tensor([[10.0, 20, 30, 40]] * 3))
    assert weights.grad.tolist() == [[20, 10, 0, 20], [0, 0, 0, 0], [20, 20, 20, 10]]
