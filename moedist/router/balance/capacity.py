"""Dropping the tokens that exceed an expert's capacity."""

import math

import torch
from torch import Tensor

from moedist.router.maps import bitmap_to_bytemap, bytemap_to_bitmap
from moedist.router.routing import Routing
from moedist.router.topk import choose
from moedist.runtime.kernels import with_kernel


@with_kernel()
def keep_heaviest(routing: Routing, capacity: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each expert's `capacity` largest weights, with ties going to the earliest tokens.

    Returns the new bitmap, and int64 [T, k], the slot to which each weight moves. It is k for one that is dropped.
    """
    chosen, top_k = bitmap_to_bytemap(routing.bitmap, routing.num_experts), routing.weights.shape[1]
    row, expert = chosen.nonzero(as_tuple=True)
    slot = chosen.cumsum(1)[row, expert] - 1
    dense = routing.weights.new_zeros(chosen.shape).index_put((row, expert), routing.weights[row, slot])
    kept = choose(dense.T, chosen.T, capacity).T
    moves = row.new_full(routing.weights.shape, top_k)
    moves[row, slot] = torch.where(kept, kept.cumsum(1) - 1, top_k)[row, expert]
    return bytemap_to_bitmap(kept).contiguous(), moves


@torch.library.custom_op("moedist::drop", mutates_args=())
def _drop(bitmap: Tensor, weights: Tensor, experts: int, factor: float, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, top_k = weights.shape
    if mask is None:
        capacity = torch.full((), math.ceil(min(tokens * top_k / experts * factor, tokens)), device=bitmap.device)
    else:  # rounds as above; with a Python divisor, a GPU would multiply by the reciprocal
        pairs = mask.sum(dtype=torch.float64) * top_k
        capacity = (pairs / torch.full_like(pairs, experts) * factor).clamp_max(tokens).ceil().long()
    return keep_heaviest(Routing(bitmap.contiguous(), weights.contiguous(), experts), capacity)


@_drop.register_fake
def _(bitmap: Tensor, weights: Tensor, experts: int, factor: float, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return bitmap.new_empty(bitmap.shape), weights.new_empty(weights.shape, dtype=torch.int64)


def within_capacity(routing: Routing, factor: float, mask: Tensor | None) -> Routing:
    """Let each expert keep ⌈T·k/E · factor⌉ tokens, where T counts unmasked tokens. Nothing is renormalised."""
    tokens, top_k = routing.weights.shape
    bitmap, moves = _drop(routing.bitmap, routing.weights.detach(), routing.num_experts, float(factor), mask)
    weights = routing.weights.new_zeros(tokens, top_k + 1).scatter(1, moves, routing.weights)
    return Routing(bitmap, weights[:, :top_k].contiguous(), routing.num_experts)
