"""Kernels of order.py: count pairs per (destination, block of rows), take one running sum, then place each pair."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.router.bits_device import load_bits
from moedist.router.order import Order, blank_order
from moedist.router.routing import Routing
from moedist.runtime.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

BLOCK_ROWS = 64


@triton.jit
def _hits(rows: tl.tensor, destination: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Return 1 where a row has a bit among a destination's SPAN experts, and 0 elsewhere."""
    hits = tl.zeros(mask.shape, tl.int32)
    for expert in range(SPAN):
        hits |= load_bits(rows, destination * SPAN + expert, mask)
    return hits


@kernel("rows", "start", "stop")
def count_kernel(
    bitmap: tl.tensor, counts: tl.tensor, bitmap_stride: tl.tensor, rows: tl.tensor, start: tl.tensor, stop: tl.tensor,
    SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    destination = start + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    listed = destination < stop
    hits = _hits(bitmap + row * bitmap_stride, destination, (row < rows)[:, None] & listed[None, :], SPAN)
    tl.store(counts + (destination - start) * tl.num_programs(0) + block, tl.sum(hits, 0), listed)


@kernel("rows", "start", "stop", "capacity")
def place_kernel(
    bitmap: tl.tensor, weights: tl.tensor, block_ends: tl.tensor, source: tl.tensor, position: tl.tensor,
    pair_weights: tl.tensor, bitmap_stride: tl.tensor, weights_stride: tl.tensor, rows: tl.tensor, start: tl.tensor,
    stop: tl.tensor, capacity: tl.tensor,
    SLOTS: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lower_bits = tl.zeros((ROWS, 1), tl.int32)
    for column in range(0, stop, COLUMNS):  # from 0, because a slot counts the destinations before `start` too
        destination = column + tl.arange(0, COLUMNS)
        listed = (destination >= start) & (destination < stop)
        mask = (row < rows)[:, None] & (destination < stop)[None, :]
        hits = _hits(bitmap + row * bitmap_stride, destination, mask, SPAN)
        slot = lower_bits + tl.cumsum(hits, 1) - 1
        lower_bits += tl.sum(hits, 1, keep_dims=True)
        end = tl.load(block_ends + (destination - start) * tl.num_programs(0) + block, listed, other=0)
        pair = (end - tl.sum(hits, 0))[None, :] + tl.cumsum(hits, 0) - 1
        placed = (hits == 1) & listed[None, :] & (slot < SLOTS) & (pair < capacity)  # safe if a row has extra bits
        tl.store(source + pair, row.to(tl.int32)[:, None], placed)
        tl.store(position + row[:, None] * SLOTS + slot, pair, placed)
        if pair_weights is not None:
            tl.store(pair_weights + pair, tl.load(weights + row[:, None] * weights_stride + slot, placed), placed)


def _columns(routing: Routing, span: int) -> int:
    return min(32, next_power_of_2(routing.num_experts // span))


def _block_counts(routing: Routing, destinations: range, span: int) -> Tensor:
    """Count the pairs of each destination and block of rows, as int32 [G, blocks]: the order in which pairs go."""
    bitmap, columns = routing.bitmap, _columns(routing, span)
    blocks = max(1, cdiv(len(bitmap), BLOCK_ROWS))
    counts = bitmap.new_empty(len(destinations), blocks, dtype=torch.int32)
    count_kernel[blocks, cdiv(len(destinations), columns)](
        bitmap, counts, bitmap.stride(0), len(bitmap), destinations.start, destinations.stop, span, BLOCK_ROWS, columns
    )
    return counts


def count_pairs(routing: Routing) -> Tensor:
    return _block_counts(routing, range(routing.num_experts), 1).sum(1)


def order_pairs(routing: Routing, destinations: range, capacity: int, span: int = 1) -> Order:
    bitmap, weights = routing.bitmap, routing.weights
    counts = _block_counts(routing, destinations, span)
    block_ends = counts.view(-1).cumsum(0, dtype=torch.int32).view_as(counts)
    order = blank_order(routing, block_ends[:, -1].contiguous(), capacity, span)
    place_kernel[(counts.shape[1],)](
        bitmap, weights, block_ends, order.source, order.position, order.weights, bitmap.stride(0), weights.stride(0),
        len(bitmap), destinations.start, destinations.stop, capacity, order.position.shape[1], span, BLOCK_ROWS,
        _columns(routing, span),
    )  # fmt: skip
    return order
