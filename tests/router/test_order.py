import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moedist.router import Routing
from moedist.router.order import count_pairs, order_pairs
from tests.sides import GPU, kernel_and_reference, kernels


def random_routing(tokens, experts, top_k):
    return Routing.from_indices(torch.randint(-1, experts, (tokens, top_k)), torch.rand(tokens, top_k), experts)


def test_worked_example(device):
    index, weights = torch.tensor([[0, 2], [1, 0]]), torch.tensor([[1.0, 2], [3, 4]])
    order = order_pairs(Routing.from_indices(index.to(device), weights.to(device), 3), range(3), 5)
    assert order.ends.tolist() == [2, 3, 4]
    assert order.source.tolist() == [0, 1, 1, 0, 0]
    assert order.position.tolist() == [[0, 3], [1, 2]]
    assert order.weights.tolist() == [1, 4, 3, 2, 0]


@given(st.lists(st.lists(st.integers(0, 11), min_size=3, max_size=3), min_size=1))
def test_a_row_is_listed_once_for_each_of_its_destinations(rows):
    routing = Routing.from_indices(torch.tensor(rows), torch.ones(len(rows), 3), 12)
    order = order_pairs(routing, range(12), 3 * len(rows))
    pairs = sorted({(expert, token) for token, row in enumerate(rows) for expert in row})
    assert order.source[: order.ends[-1]].tolist() == [token for _, token in pairs]
    for token, position in enumerate(order.position.tolist()):
        assert [p for p in position if p >= 0] == [p for p, pair in enumerate(pairs) if pair[1] == token]


@pytest.mark.parametrize(
    ("tokens", "experts", "destinations"),
    [
        (0, 8, range(8)),
        (150, 5, range(5)),
        (150, 72, range(36, 72)),
        (150, 72, range(3, 6)),
    ],
)
def test_kernel_matches_reference(tokens, experts, destinations):
    routing = random_routing(tokens, experts, 4)
    got, want = kernel_and_reference(order_pairs, routing, destinations, 4 * tokens)
    torch.testing.assert_close(vars(got), vars(want), rtol=0, atol=0)
    assert torch.equal(*kernel_and_reference(count_pairs, routing))


def test_the_kernel_stays_inside_its_buffers_when_a_row_has_too_many_bits():
    with kernels() as device:
        bitmap = torch.full((3, 1), 0b1111, dtype=torch.uint8, device=device)
        order = order_pairs(Routing(bitmap, torch.ones(3, 2, device=device), 4), range(4), 5)
    assert order.position.tolist() == [[0, 3], [1, 4], [2, -1]]


def test_the_pairs_of_extra_bits_and_a_long_tail_are_zeros():
    with kernels() as device:
        bitmap = torch.full((2, 1), 0b11, dtype=torch.uint8, device=device)
        order = order_pairs(Routing(bitmap, torch.ones(2, 1, device=device), 2), range(2), 2100)
    assert order.source.tolist() == [0, 1] + [0] * 2098 and order.weights.tolist() == [1, 1] + [0] * 2098


@pytest.mark.slow
def test_segments_of_several_blocks():
    tokens, experts, top_k = (100_001, 200, 8) if GPU else (4100, 3, 1)
    routing = random_routing(tokens, experts, top_k)
    got, want = kernel_and_reference(order_pairs, routing, range(1, experts), tokens * top_k)
    torch.testing.assert_close(vars(got), vars(want), rtol=0, atol=0)
    assert torch.equal(*kernel_and_reference(count_pairs, routing))
