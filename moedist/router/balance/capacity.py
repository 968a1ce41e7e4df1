"""Dropping the tokens that exceed an expert's capacity."""

import math

import torch
from torch import Tensor

from moedist.router.maps import bitmap_to_bytemap, bytemap_to_bitmap
from moedist.router.routing import Routing
from moedist.router.slots import empty_slots
from moedist.router.topk import choose
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda routing, *_: routing.bitmap.new_empty((), dtype=torch.int64))
def expert_capacity(routing: Routing, factor: float, mask: Tensor | None) -> Tensor:
    """⌈T·k/E · factor⌉ in float64, and at most T, the number of unmasked tokens. It is an int64 scalar."""
    tokens = routing.weights.shape[0] if mask is None else int(mask.sum())
    capacity = math.ceil(min(tokens * routing.weights.shape[1] / routing.num_experts * factor, tokens))
    return torch.tensor(capacity, device=routing.device)


@with_kernel(lambda routing, _: empty_slots(routing.weights, routing.num_experts))
def keep_heaviest(routing: Routing, capacity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each expert's `capacity` largest weights, with ties going to the earliest tokens.

    Returns the new weights, the new bitmap, and the moves from the old weights (see slots.py).
    """
    chosen, top_k = bitmap_to_bytemap(routing.bitmap, routing.num_experts), routing.weights.shape[1]
    row, expert = chosen.nonzero(as_tuple=True)
    slot = chosen.cumsum(1)[row, expert] - 1
    dense = routing.weights.new_zeros(chosen.shape).index_put((row, expert), routing.weights[row, slot])
    kept = choose(dense.T, chosen.T, capacity).T
    moves = row.new_full(routing.weights.shape, top_k)
    moves[row, slot] = torch.where(kept, kept.cumsum(1) - 1, top_k)[row, expert]
    weights = routing.weights.new_zeros(len(moves), top_k + 1).scatter(1, moves, routing.weights)[:, :top_k]
    return weights.contiguous(), bytemap_to_bitmap(kept).contiguous(), moves.int()
