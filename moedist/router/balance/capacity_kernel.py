"""Kernels of capacity.py: list the pairs by expert, mark those that each expert keeps, then rebuild each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.router.choice_device import OUT, keys_of
from moedist.router.order_kernel import order_pairs
from moedist.router.routing import Routing
from moedist.router.tile_device import load_chosen, load_slots, locate, row_tiling, store_chosen
from moedist.runtime.launch import kernel

BLOCK = tl.constexpr(2048)


@triton.jit
def _keys(weights: tl.tensor, pair: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where(pair < end, keys_of(tl.load(weights + pair, pair < end, other=0)), OUT)


@triton.jit
def _count_above(weights: tl.tensor, first: tl.tensor, end: tl.tensor, key: tl.tensor) -> tl.tensor:
    above = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, end, BLOCK):
        above += (_keys(weights, start + tl.arange(0, BLOCK), end) > key).to(tl.int32)
    return tl.sum(above)


@kernel()
def mark_heaviest_kernel(weights: tl.tensor, ends: tl.tensor, capacity: tl.tensor, kept: tl.tensor) -> None:
    """Each program takes one expert, and finds the smallest weight to keep by bisection, which needs no sort."""
    expert = tl.program_id(0)
    first, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    room = tl.load(capacity).to(tl.int32)
    lightest, ties = tl.full((), -(2**31), tl.int32), room
    if end - first > room:
        for bit in range(32):  # up to the first key that has fewer than `room` above it; the first step wraps to 0
            trial = lightest + (tl.full((), 1, tl.int32) << 31 - bit)
            lightest = tl.where(_count_above(weights, first, end, trial - 1) >= room, trial, lightest)
        ties = room - _count_above(weights, first, end, lightest)
    for start in range(first, end, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        keys = _keys(weights, pair, end)
        tied = (keys == lightest).to(tl.int32)
        tl.store(kept + pair, (keys > lightest) | (tied == 1) & (tl.cumsum(tied, 0) <= ties), pair < end)
        ties -= tl.sum(tied)


@kernel("tokens")
def repack_kernel(
    bitmap: tl.tensor, stays: tl.tensor, new_bitmap: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, live, first = locate(tokens, ROWS, BYTES)
    kept = load_slots(stays + row * K, load_chosen(bitmap, row, live, first, E), K) != 0
    store_chosen(new_bitmap, kept, row, live, first, E)


def keep_heaviest(routing: Routing, capacity: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, top_k), experts = routing.weights.shape, routing.num_experts
    order = order_pairs(routing, range(experts), tokens * top_k)
    kept = order.position.new_zeros(tokens * top_k + 1)  # an empty slot's position, −1, reads the last
    mark_heaviest_kernel[(experts,)](order.weights, order.ends, capacity, kept, num_warps=8)
    stays, bitmap, (grid, tile) = kept[order.position], torch.empty_like(routing.bitmap), row_tiling(tokens, experts)
    repack_kernel[grid](routing.bitmap, stays, bitmap, tokens, top_k, **tile)
    return bitmap, torch.where(stays != 0, stays.cumsum(1) - 1, top_k)
