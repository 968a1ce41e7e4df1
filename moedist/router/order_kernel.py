"""Kernels of order.py: count each destination's pairs, then place each pair.

Rows come in *blocks*, and a run of blocks is a *segment*. There are so few segments that each program that places a
block can add up their counts by itself, so no launch is needed for a running sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.router.bits_device import load_bits
from moedist.router.order import Order, empty_order
from moedist.router.routing import Routing
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

ROWS = tl.constexpr(64)  # the rows in a block
SEGMENTS = tl.constexpr(64)  # the most segments that there can be
RUN = tl.constexpr(1024)  # the values that a program clears at a time


@kernel("rows", "start", "stop", "segment_blocks")
def count_kernel(
    bitmap: tl.tensor, totals: tl.tensor, earlier: tl.tensor, position: tl.tensor, bitmap_stride: tl.tensor,
    rows: tl.tensor, start: tl.tensor, stop: tl.tensor, segment_blocks: tl.tensor,
    SLOTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `totals` [segments, G], and `earlier` [blocks, G] with the pairs before each block within its segment.

    It also fills `position` with −1, so that `place_kernel` need write only the slots that are listed.
    """
    segment, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    listed, total = column < stop - start, tl.zeros((COLUMNS,), tl.int32)
    for step in range(segment_blocks):
        block = (segment * segment_blocks + step).to(tl.int64)
        row = block * ROWS + tl.arange(0, ROWS)
        hits = load_bits(bitmap + row * bitmap_stride, start + column, (row < rows)[:, None] & listed[None, :])
        if position is not None:
            tl.store(earlier + block * (stop - start) + column, total, listed & (block * ROWS < rows))
            slot = tl.arange(0, ROWS * triton.next_power_of_2(SLOTS))
            ours = (tl.program_id(1) == 0) & (slot < tl.minimum(rows - block * ROWS, ROWS) * SLOTS)
            tl.store(position + block * ROWS * SLOTS + slot, -1, ours)
        total += tl.sum(hits, 0)
    tl.store(totals + segment * (stop - start) + column, total, listed)


@kernel("rows", "start", "stop", "segment_blocks", "capacity")
def place_kernel(
    bitmap: tl.tensor, weights: tl.tensor, totals: tl.tensor, earlier: tl.tensor, ends: tl.tensor, source: tl.tensor,
    position: tl.tensor, pair_weights: tl.tensor, bitmap_stride: tl.tensor, weights_stride: tl.tensor, rows: tl.tensor,
    start: tl.tensor, stop: tl.tensor, segment_blocks: tl.tensor, capacity: tl.tensor,
    SLOTS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    block, blocks = tl.program_id(0), tl.num_programs(0)
    row, segment = block.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, SEGMENTS)[:, None]
    lower_bits, pairs = tl.zeros((ROWS, 1), tl.int32), tl.zeros((), tl.int32)
    for lowest in range(0, stop, COLUMNS):  # from 0, because a slot counts the destinations before `start` too
        destination = lowest + tl.arange(0, COLUMNS)
        column, listed = destination - start, (destination >= start) & (destination < stop)
        counted = (segment * segment_blocks < blocks) & listed[None, :]
        counts = tl.load(totals + segment * (stop - start) + column[None, :], counted, other=0)
        total = tl.sum(counts, 0)
        end = pairs + tl.cumsum(total, 0)
        pairs += tl.sum(total)
        tl.store(ends + column, end, listed & (block == 0))
        first = end - tl.sum(tl.where(segment >= block // segment_blocks, counts, 0), 0)
        first += tl.load(earlier + block.to(tl.int64) * (stop - start) + column, listed & (rows > 0), other=0)

        mask = (row < rows)[:, None] & (destination < stop)[None, :]
        hits = load_bits(bitmap + row * bitmap_stride, destination, mask)
        slot = lower_bits + tl.cumsum(hits, 1) - 1
        lower_bits += tl.sum(hits, 1, keep_dims=True)
        pair = first[None, :] + tl.cumsum(hits, 0) - 1
        placed = (hits == 1) & listed[None, :] & (pair < capacity)
        real = placed & (slot < SLOTS)  # the pairs of a row's extra bits get zeros
        tl.store(source + pair, tl.where(real, row.to(tl.int32)[:, None], 0), placed)
        tl.store(position + row[:, None] * SLOTS + slot, pair, real)
        weight = tl.load(weights + row[:, None] * weights_stride + slot, real, other=0)
        tl.store(pair_weights + pair, weight, placed)
    for tail in range(pairs + block * RUN, capacity, blocks * RUN):
        unused = tail + tl.arange(0, RUN)
        tl.store(source + unused, 0, unused < capacity)
        tl.store(pair_weights + unused, 0.0, unused < capacity)


def _split(rows: int) -> tuple[int, int, int]:
    """The number of blocks, of blocks in a segment, and of segments. Without rows, one block still writes the ends."""
    blocks = max(cdiv(rows, ROWS.value), 1)
    segment_blocks = cdiv(blocks, SEGMENTS.value)
    return blocks, segment_blocks, cdiv(blocks, segment_blocks)


def _columns(routing: Routing) -> int:
    return min(32, next_power_of_2(int(routing.num_experts)))


def count_pairs(routing: Routing) -> Tensor:
    bitmap, experts, columns = routing.bitmap, int(routing.num_experts), _columns(routing)
    _, segment_blocks, segments = _split(bitmap.shape[0])
    totals = bitmap.new_empty(segments, experts, dtype=torch.int64)
    count_kernel[segments, cdiv(experts, columns)](
        bitmap, totals, None, None, bitmap.stride(0), bitmap.shape[0], 0, experts, segment_blocks, 0, columns
    )
    return totals.sum(0)


def order_pairs(routing: Routing, destinations: range, capacity: int) -> Order:
    bitmap, weights = routing.bitmap, routing.weights
    order, columns = empty_order(routing, destinations, capacity), _columns(routing)
    blocks, segment_blocks, segments = _split(bitmap.shape[0])
    totals, earlier = (order.ends.new_empty(count, len(destinations)) for count in (segments, blocks))
    sizes = bitmap.shape[0], destinations.start, destinations.stop, segment_blocks
    constants = int(order.position.shape[1]), columns
    count_kernel[segments, cdiv(len(destinations), columns)](
        bitmap, totals, earlier, order.position, bitmap.stride(0), *sizes, *constants
    )
    place_kernel[(blocks,)](
        bitmap, weights, totals, earlier, order.ends, order.source, order.position, order.weights, bitmap.stride(0),
        weights.stride(0), *sizes, capacity, *constants, num_warps=8,
    )  # fmt: skip
    return order
