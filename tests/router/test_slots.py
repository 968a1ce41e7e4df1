import pytest
import torch

from moedist.router import Routing
from moedist.router.slots import gather_slots, sort_indices
from tests.sides import all_same, kernel_and_reference, same_bytes


def test_indices_are_sorted_merged_and_skipped(device):
    index = torch.tensor([[9, 2, 10, 9], [-1, 2**32 + 1, -100, 10], [7, 7, 7, 0]], device=device)
    weights = torch.tensor([[1, 2, torch.nan, 4], [1, 1, 1, 1], [1, 2, 3, 4]], device=device, requires_grad=True)
    routing = Routing.from_indices(index, weights, 10)
    assert routing.bitmap.tolist() == [[0b100, 0b10], [0, 0], [0b10000001, 0]]
    assert routing.weights.tolist() == [[2, 5, 0, 0], [0, 0, 0, 0], [4, 6, 0, 0]]
    routing.weights.backward(torch.tensor([[10.0, 20, 30, 40]], device=device).expand(3, 4))
    assert weights.grad.tolist() == [[20, 10, 0, 20], [0, 0, 0, 0], [20, 20, 20, 10]]


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "index_dtype", "dtype"),
    [
        (0, 8, 2, torch.int64, torch.float32),
        (9, 1, 1, torch.int8, torch.float16),
        (3, 2048, 32, torch.int16, torch.float32),
        (7, 300, 5, torch.uint8, torch.float64),
        (70, 5, 3, torch.int32, torch.float32),
        (21, 128, 8, torch.int64, torch.bfloat16),
    ],
)
def test_kernels_match_the_references(tokens, experts, top_k, index_dtype, dtype):
    index = torch.randint(-2, experts + 2, (top_k, tokens)).to(index_dtype).T
    weights = (torch.randint(-99, 99, (tokens, 2 * top_k)) / 8).to(dtype)[:, ::2]  # duplicates add up exactly
    got, want = kernel_and_reference(sort_indices, index, weights, experts)
    assert all_same(got, want)
    assert same_bytes(*kernel_and_reference(gather_slots, want[2], torch.randn(tokens, top_k), dtype))


def test_weights_broadcast_and_indices_may_be_floats(device):
    weights = torch.tensor([[2.0], [3]], device=device, requires_grad=True)
    routing = Routing.from_indices(torch.tensor([[1.0, 0], [2, 9]], device=device), weights, 3)
    routing.weights.sum().backward()
    assert routing.bitmap.tolist() == [[0b11], [0b100]] and routing.weights.tolist() == [[2, 2], [3, 0]]
    assert weights.grad.tolist() == [[2], [1]]


@pytest.mark.parametrize(
    ("shape", "place", "experts", "message"),
    [((4,), "cpu", 3, r"\(4,\).*\[T, k\]"), ((4, 2), "meta", 3, "on one device"), ((4, 2), "cpu", 0, "num_experts=0")],
)
def test_bad_input_is_named(shape, place, experts, message):
    with pytest.raises(ValueError, match=message):
        Routing.from_indices(torch.zeros(shape).long(), torch.ones(shape, device=place), experts)


def test_routing_from_indices_has_second_and_forward_mode_derivatives(device):
    index, weights = torch.tensor([[2, 0], [1, -1]], device=device), torch.tensor([[1.0, 2], [3, 4]], device=device)

    def cubes(weights):
        return Routing.from_indices(index, weights, 3).weights.pow(3).sum()

    assert torch.func.grad(cubes)(weights).tolist() == [[3, 12], [27, 0]]
    assert torch.func.jvp(cubes, (weights,), (torch.ones_like(weights),))[1].item() == 42
    (first,) = torch.autograd.grad(cubes(weights.requires_grad_()), weights, create_graph=True)
    assert torch.autograd.grad(first.sum(), weights)[0].tolist() == [[6, 12], [18, 0]]
