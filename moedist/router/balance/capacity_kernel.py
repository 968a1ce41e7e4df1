"""Kernels of capacity.py: list the pairs by expert, mark those that each expert keeps, then rebuild each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.router.choice_device import OUT, keys_of
from moedist.router.order_kernel import order_pairs
from moedist.router.routing import Routing
from moedist.router.slots import empty_slots
from moedist.router.tile_device import (
    as_bytes,
    clear_slots,
    columns,
    contiguous,
    first_slots,
    load_chosen,
    locate,
    row_sum,
    row_tiling,
    store_chosen,
)
from moedist.runtime.kernels.launch import kernel

BLOCK = tl.constexpr(2048)


@kernel("tokens")
def expert_capacity_kernel(
    mask: tl.tensor, capacity: tl.tensor, tokens: tl.tensor, K: tl.constexpr, E: tl.constexpr, FACTOR: tl.constexpr
) -> None:
    """FACTOR is a constant because an argument would be rounded to float32."""
    real = tokens
    if mask is not None:
        seen = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, tokens, BLOCK):
            token = start + tl.arange(0, BLOCK)
            seen += (tl.load(mask + token, token < tokens, other=0) != 0).to(tl.int32)
        real = tl.sum(seen)
    real = real.to(tl.float64)
    share = tl.minimum(real * K / E * tl.full((), FACTOR, tl.float64), real)
    whole = share.to(tl.int64)
    tl.store(capacity, whole + (whole.to(tl.float64) < share).to(tl.int64))


@triton.jit
def _keys(weights: tl.tensor, pair: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where(pair < end, keys_of(tl.load(weights + pair, pair < end, other=0)), OUT)


@triton.jit
def _count_above(weights: tl.tensor, first: tl.tensor, end: tl.tensor, key: tl.tensor) -> tl.tensor:
    above = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, end, BLOCK):
        above += (_keys(weights, start + tl.arange(0, BLOCK), end) > key).to(tl.int32)
    return tl.sum(above)


@kernel("pairs")
def mark_heaviest_kernel(
    weights: tl.tensor, ends: tl.tensor, capacity: tl.tensor, kept: tl.tensor, pairs: tl.tensor
) -> None:
    """Each program takes one expert, and finds the smallest weight to keep by bisection, which needs no sort."""
    expert = tl.program_id(0)
    first, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    end = tl.minimum(end, pairs).to(tl.int32)  # a replayed row may have too many bits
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
    bitmap: tl.tensor, weights: tl.tensor, position: tl.tensor, marks: tl.tensor, new_weights: tl.tensor,
    new_bitmap: tl.tensor, moves: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """It goes bit by bit, as `store_slots` does."""
    row, live, first = locate(tokens, ROWS, BYTES)
    chosen = load_chosen(bitmap, row, live, first, E)
    slot, byte, kept = first_slots(chosen), as_bytes(chosen), tl.zeros(chosen.shape, tl.int1)
    for bit in tl.static_range(8):
        pair = tl.load(position + row * K + slot, (byte >> bit & 1 == 1) & (slot < K), other=-1)
        kept |= (columns(0) == bit) & (tl.load(marks + pair, pair >= 0, other=0) != 0)
        slot += byte >> bit & 1
    store_chosen(new_bitmap, kept, row, live, first, E)
    slot, new_slot, new_byte = first_slots(chosen), first_slots(kept), as_bytes(kept)
    for bit in tl.static_range(8):
        present, stays = byte >> bit & 1, new_byte >> bit & 1
        tl.store(moves + row * K + slot, tl.where(stays == 1, new_slot, K), (present == 1) & (slot < K))
        tl.store(new_weights + row * K + new_slot, tl.load(weights + row * K + slot, stays == 1), stays == 1)
        slot, new_slot = slot + present, new_slot + stays
    clear_slots(moves + row * K, row_sum(chosen.to(tl.int32)), live, K, K)
    clear_slots(new_weights + row * K, row_sum(kept.to(tl.int32)), live, K)


def expert_capacity(routing: Routing, factor: float, mask: Tensor | None) -> Tensor:
    capacity, (tokens, top_k) = routing.bitmap.new_empty((), dtype=torch.int64), routing.weights.shape
    expert_capacity_kernel[(1,)](contiguous(mask), capacity, tokens, int(top_k), int(routing.num_experts), factor)
    return capacity


def keep_heaviest(routing: Routing, capacity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, top_k, experts = routing.weights.shape[0], int(routing.weights.shape[1]), int(routing.num_experts)
    order = order_pairs(routing, range(experts), tokens * top_k)
    marks, results = torch.empty_like(order.source), empty_slots(routing.weights, experts)
    mark_heaviest_kernel[(experts,)](order.weights, order.ends, capacity, marks, tokens * top_k, num_warps=8)
    grid, tile = row_tiling(tokens, experts)
    repack_kernel[grid](routing.bitmap, routing.weights, order.position, marks, *results, tokens, top_k, **tile)
    return results
