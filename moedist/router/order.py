"""From bits to positions: the order in which rows go to experts, found by counting and never by sorting.

A *pair* is a row together with an expert for which it has a bit. The *destinations* are the experts that are listed.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moedist.router.maps import bitmap_to_bytemap
from moedist.router.routing import Routing
from moedist.runtime.kernels import with_kernel


@dataclass(frozen=True)
class Order:
    """Pairs listed by destination, and by row within a destination.

    ends: int32 [G], where each destination's pairs end.
    source: int32 [P], the row of each pair. Zero past the last pair.
    position: int32 [T, k], the pair of each of a row's slots, or −1 if it is not listed.
    weights: float32 [P], each pair's routing weight, zero past the last pair.

    If row 0 chose experts {0, 2} and row 1 chose {0, 1}, then ends = [2, 3, 4], source = [0, 1, 1, 0] and
    position = [[0, 3], [1, 2]].
    """

    ends: Tensor
    source: Tensor
    position: Tensor
    weights: Tensor


def empty_order(routing: Routing, destinations: range, capacity: int) -> Order:
    rows, top_k = routing.weights.shape
    integers = partial(routing.bitmap.new_empty, dtype=torch.int32)
    weights = routing.weights.new_empty(capacity)
    return Order(integers(len(destinations)), integers(capacity), integers(rows, top_k), weights)


@with_kernel(lambda routing: routing.bitmap.new_empty(routing.num_experts, dtype=torch.int64))
def count_pairs(routing: Routing) -> Tensor:
    """Count the rows that chose each expert, as int64 [E]."""
    return bitmap_to_bytemap(routing.bitmap, routing.num_experts).sum(0)


@with_kernel(empty_order)
def order_pairs(routing: Routing, destinations: range, capacity: int) -> Order:
    """List the pairs of `destinations`. `capacity` must be at least their number."""
    hits = bitmap_to_bytemap(routing.bitmap, routing.num_experts)
    listed = hits[:, destinations.start : destinations.stop]
    destination, row = listed.T.nonzero(as_tuple=True)
    slot = hits.cumsum(1)[row, destination + destinations.start] - 1
    order = empty_order(routing, destinations, capacity)
    order.ends.copy_(listed.sum(0).cumsum(0))
    order.source.zero_()[: len(row)] = row
    order.position.fill_(-1)[row, slot] = torch.arange(len(row), dtype=torch.int32, device=row.device)
    order.weights.zero_()[: len(row)] = routing.weights[row, slot]
    return order
