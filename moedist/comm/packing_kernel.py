"""Kernels of packing.py. Each reads a token once, and stores it once for each of its slots."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.comm.layout import Packed
from moedist.comm.packing import Run
from moedist.quant.blocks_device import largest_along, load_blocks, quantizer_tiling
from moedist.quant.formats import Format
from moedist.quant.formats.arithmetic_device import (
    BLOCK,
    RCEIL,
    encode,
    has_block_scales,
    outer_scales,
    threads_per_scale,
)
from moedist.quant.formats.floats_device import amax, as_int, larger
from moedist.quant.formats.rounding_device import noise_at
from moedist.quant.outputs_device import constant
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2


class Wire(NamedTuple):
    """The rows as bytes and as int32 words, and where each token goes. From `slots` on, the fields are constants."""

    bytes: Any
    words: Any
    position: Any
    slots: Any
    bitmap_bytes: Any
    top_k: Any
    scales: Any
    scales_end: Any
    outer_scale: Any
    bitmap: Any
    weights: Any
    length: Any


@triton.constexpr_function
def _lanes(count: int) -> int:
    """`next_power_of_2`, which Triton does not let a kernel call."""
    return 1 << max(count - 1, 0).bit_length()


@triton.jit
def _target(wire: Wire, token: tl.tensor, live: tl.tensor, slot: tl.constexpr) -> tl.tensor:
    """The row that takes each token's copy for this slot, or −1."""
    if wire.position is None:
        row = tl.where(live, token, -1)
    else:
        row = tl.load(wire.position + token * wire.slots + slot, live, other=-1).to(tl.int64)
    return row


@triton.jit
def _store_routing(
    wire: Wire, bitmap: tl.tensor, weights: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Store all that follows the block scales, gaps included, except for the outer scale."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, live = first + index, index < count
    byte = wire.scales_end + tl.arange(0, _lanes(wire.weights - wire.scales_end))[None, :]
    word = tl.arange(0, _lanes((wire.length - wire.weights) // 4))[None, :]
    bits, values = tl.zeros((ROWS, byte.shape[1]), tl.uint8), tl.zeros((ROWS, word.shape[1]), tl.int32)
    if bitmap is not None:
        column = byte - wire.bitmap
        held = live & (column >= 0) & (column < wire.bitmap_bytes)
        bits = tl.load(bitmap + token * wire.bitmap_bytes + column, held, other=0)
    if weights is not None:
        values = as_int(tl.load(weights + token * wire.top_k + word, live & (word < wire.top_k), other=0))
    own_bytes = (byte < wire.outer_scale) | (byte >= wire.bitmap) & (byte < wire.weights)
    word += wire.weights // 4
    for slot in range(wire.slots):
        row = _target(wire, token, live, slot)
        tl.store(wire.bytes + row * wire.length + byte, bits, (row >= 0) & own_bytes)
        tl.store(wire.words + row * (wire.length // 4) + word, values, (row >= 0) & (word < wire.length // 4))


@kernel("first", "count")
def pack_quantized_kernel(
    x: tl.tensor, bitmap: tl.tensor, weights: tl.tensor, seed: tl.tensor, wire: Wire, first: tl.tensor,
    count: tl.tensor, FORMAT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """A thread takes a block of 16 values at a step, as in `quantize_rows_kernel`."""
    SHARED: tl.constexpr = threads_per_scale(FORMAT)
    thread = tl.arange(0, ROWS * BLOCKS)
    index, lane = tl.program_id(0).to(tl.int64) * ROWS + thread // BLOCKS, thread % BLOCKS
    token, live = first + index, index < count
    largest = tl.zeros(lane.shape, tl.float32)
    for start in range(0, WIDTH, BLOCKS):
        block = start + lane
        largest = larger(largest, amax(load_blocks(x, token * WIDTH + block, live & (block < WIDTH)), 1))
    outer = outer_scales(largest_along(largest, 1, ROWS), FORMAT)
    for start in range(0, WIDTH, BLOCKS):
        block = start + lane
        values = load_blocks(x, token * WIDTH + block, live & (block < WIDTH))
        block_amax, noise = amax(values, 1), None
        if SHARED == 2:
            block_amax = largest_along(block_amax, 1, ROWS * BLOCKS // 2)
        if seed is not None:
            noise = noise_at(seed, token, block)
        words, scale_bytes, _, _ = encode(values, block_amax, outer, noise, FORMAT, RCEIL)
        for slot in tl.static_range(wire.slots):
            row = _target(wire, token, live, slot)
            mask = (row >= 0) & (block < WIDTH)
            at = row * (wire.length // 4) + block * words.shape[1]
            tl.store(wire.words + at[:, None] + tl.arange(0, words.shape[1])[None, :], words, mask[:, None])
            if has_block_scales(FORMAT):
                at = row * wire.length + wire.scales + block // SHARED
                tl.store(wire.bytes + at, scale_bytes.to(tl.uint8), mask & (block % SHARED == 0))
    for slot in range(wire.slots):
        row = _target(wire, token, live, slot)
        tl.store(
            wire.words + row * (wire.length // 4) + wire.outer_scale // 4, as_int(outer[1]), (row >= 0) & (lane == 0)
        )
    _store_routing(wire, bitmap, weights, first, count, ROWS)


@kernel("first", "count")
def pack_values_kernel(
    x: tl.tensor, bitmap: tl.tensor, weights: tl.tensor, out: tl.tensor, wire: Wire, first: tl.tensor, count: tl.tensor,
    STRIDE: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, live = first + index, index < count
    values = tl.load(x + token * K + column, live & (column < K), other=0)
    if x.dtype != out.dtype:
        values = values.to(tl.float32).to(out.dtype.element_ty)
    for slot in tl.static_range(wire.slots):
        row = _target(wire, token, live, slot)
        tl.store(out + row * STRIDE + column, values, (row >= 0) & (column < K))
    if tl.program_id(1) == 0:
        _store_routing(wire, bitmap, weights, first, count, ROWS)


def pack_rows(
    out: Packed, x: Tensor, bitmap: Tensor | None, weights: Tensor | None, position: Tensor | None, run: Run,
    seed: Tensor | None,
) -> None:  # fmt: skip
    layout, width = out.layout, x.shape[1]
    sizes = 1 if position is None else position.shape[1], layout.bitmap_bytes, layout.top_k, *layout.starts
    wire = Wire(out.data, out.data.view(torch.int32), position, *(constant(int(size)) for size in sizes))
    if isinstance(layout.form, Format):
        tiling = quantizer_tiling(width, layout.form)
        pack_quantized_kernel[(cdiv(run[1], tiling["ROWS"]),)](
            x, bitmap, weights, seed, wire, *run, layout.form.name, width // BLOCK.value, **tiling
        )
        return
    values, columns = out.data.view(layout.form), min(1024, next_power_of_2(width))
    rows = min(32, 2048 // columns)
    pack_values_kernel[cdiv(run[1], rows), cdiv(width, columns)](
        x, bitmap, weights, values, wire, *run, values.shape[1], width, rows, columns
    )
