import pytest
import torch

from moedist.router import Routing, bitmap_to_bytemap, route
from moedist.router.balance.capacity import expert_capacity, keep_heaviest
from moedist.router.balance.ops import within_capacity
from tests import golden
from tests.sides import WIDTHS, all_same, kernel_and_reference, same_bytes


@golden.cases("router", lambda case: case["kind"] == "drop")
def test_matches_megatron(case, device):
    want, args = golden.load(case, device), case["args"]
    routing = within_capacity(route(want["logits"], args["topk"], golden.rule(case)), args["capacity_factor"], None)
    assert same_bytes(routing.bitmap, want["dropped_bitmap"])
    assert bitmap_to_bytemap(routing.bitmap, routing.num_experts).sum(0).max() == args["capacity"]
    filled = torch.arange(args["topk"], device=device) < want["dropped_routing_map"].sum(1, keepdim=True)
    golden.assert_close(routing.weights[filled], want["dropped_probs"][want["dropped_routing_map"]])
    assert not routing.weights[~filled].any()


def test_ties_go_to_the_earliest_token_and_gradients_follow_the_weights(device):
    weights = torch.tensor([[1.0, 1], [2, 3], [1, 1], [1, 5]], device=device, requires_grad=True)
    routing = within_capacity(Routing(torch.full((4, 1), 0b11, dtype=torch.uint8, device=device), weights, 4), 1, None)
    assert routing.bitmap.flatten().tolist() == [0b01, 0b11, 0, 0b10]
    assert routing.weights.tolist() == [[1, 0], [2, 3], [0, 0], [5, 0]]
    routing.weights.backward(torch.tensor([[10.0, 20]] * 4, device=device))
    assert weights.grad.tolist() == [[10, 0], [10, 20], [0, 0], [0, 10]]


@pytest.mark.parametrize("capacity", [1, 700, 2600, 5000])
def test_kernel_matches_reference_on_long_lists_of_any_weights(capacity):
    routing = route(torch.randn(5000, 3) + torch.tensor([2, 0, -1]), 2)
    weights = (torch.randn(5000, 2) * 2).round()
    weights[::97], weights[1::89], weights[2::83] = torch.nan, -torch.inf, torch.rand(1)
    assert all_same(*kernel_and_reference(keep_heaviest, Routing(routing.bitmap, weights, 3), torch.tensor(capacity)))


@pytest.mark.parametrize("experts", WIDTHS)
def test_every_tile_shape_moves_each_weight_to_its_slot(experts):
    logits = torch.randn(40, experts) + 2 * torch.randn(experts)
    assert all_same(*kernel_and_reference(keep_heaviest, route(logits, 4), torch.tensor(9)))


@pytest.mark.parametrize(("tokens", "factor"), [(0, 1), (21, 1), (30, 0.7), (35, 1e30)])
def test_capacity_counts_real_tokens_only(tokens, factor, device):
    logits, real = torch.randn(50, 7, device=device), torch.randperm(50, device=device) < tokens
    got = within_capacity(route(logits, 3).masked(real), factor, real)
    want = within_capacity(route(logits[real], 3), factor, None)
    assert all_same([got.bitmap[real], got.weights[real]], [want.bitmap, want.weights])
    assert not got.bitmap[~real].any()


@pytest.mark.parametrize(("tokens", "factor"), [(0, 1.0), (30, 0.7), (70, 1.1), (4100, 0.1), (35, 1e30)])
def test_the_kernel_rounds_the_capacity_as_python_does(tokens, factor):
    routing = route(torch.randn(tokens, 7), 3)
    for mask in (None, torch.ones(tokens, dtype=torch.bool), torch.rand(tokens) < 0.5):
        assert same_bytes(*kernel_and_reference(expert_capacity, routing, factor, mask))
