"""Kernels of gather.py."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.gemm.operands.gather import empty_gathered, gathered_shape, transposed_shape
from moedist.quant.blocks_device import locate_blocks, streaming_tiling
from moedist.quant.formats.arithmetic_device import (
    BLOCK,
    decode_codes,
    decode_scales,
    has_block_scales,
    threads_per_scale,
    words_of,
)
from moedist.quant.formats.layout import tile_count
from moedist.quant.formats.layout_device import padded_columns, scale_offset, stack_unit
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import TILE, locate_rows
from moedist.quant.outputs import Outputs, Quantized
from moedist.quant.outputs_device import (
    Sink,
    constant,
    operand_scales,
    sink,
    store_operand,
    store_outer,
    store_padding,
    store_scales,
    store_words,
)
from moedist.quant.qtensor import QTensor, per_row
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

TRANSPOSE_TILING = {"BLOCKS": 16, "num_warps": 4}


class Stored(NamedTuple):
    """A `QTensor` as a kernel argument, with its codes as int64. The last two are constants.

    The outer scales are per row, or if they have no stride, per matrix of a stack.
    """

    codes: Any
    codes_stride: Any
    scales: Any
    scales_stride: Any
    outer: Any
    outer_stride: Any
    format: Any
    layout: Any


def _stored(q: QTensor, with_outer: bool) -> Stored:
    codes, outer, outer_stride = q.codes.view(torch.int64), q.outer_scale if with_outer else None, None
    if outer is not None and q.outer == "group" and q.groups is None:
        outer = outer.contiguous()
    elif outer is not None:
        outer = per_row(outer, q.outer, q.shape, q.groups).flatten()
        outer_stride = outer.stride(0)
    scales: tuple[Any, Any] = None, None
    if q.number_format.block:
        scales = q.scales, q.scales.stride(-2) if q.layout == "plain" else None
    return Stored(codes, codes.stride(-2), *scales, outer, outer_stride, constant(q.format), constant(q.layout))


@triton.jit
def _origin(source: tl.tensor, rows: tl.tuple) -> tl.tensor:
    row = rows[0]
    if source is not None:
        row = tl.load(source + row, rows[2], other=0).to(tl.int64)
    return row


@triton.jit
def _load_outer(q: Stored, matrix: tl.tensor, origin: tl.tensor, rows: tl.tuple) -> tl.tensor:
    if q.outer_stride is None:
        outer = tl.full(origin.shape, tl.load(q.outer + matrix), tl.float32)
    else:
        outer = tl.load(q.outer + origin * q.outer_stride, rows[2], other=1)
    return outer


@triton.jit
def _load(q: Stored, origin: tl.tensor, rows: tl.tuple, block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Load the packed codes and the scale byte of each run of 16 values, with zeros for the padding."""
    mask, row = rows[2] & (block < WIDTH), q.codes + origin * q.codes_stride
    if not has_block_scales(q.format):
        halves = tl.expand_dims(row + 2 * block, -1) + tl.arange(0, 2)
        low, high = tl.split(tl.load(halves, tl.expand_dims(mask, -1), other=0))
        words = words_of(low) + words_of(high)
        scale_bytes = tl.zeros(mask.shape, tl.int32)
    else:
        codes, column = tl.load(row + block, mask, other=0), block // threads_per_scale(q.format)
        words = words_of(codes)
        if q.layout == "plain":
            at = origin * q.scales_stride + column
        else:
            at = scale_offset(rows[1], column, padded_columns(WIDTH // threads_per_scale(q.format), q.layout), q.layout)
        scale_bytes = tl.load(q.scales + at, mask, other=0).to(tl.int32)
    return words, scale_bytes


@triton.jit
def copy_rows(
    LOAD: tl.constexpr, q: Stored, source: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, out: Sink,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`gather`, with a function like `_load` that knows where q's blocks lie."""
    matrix, any_live, rows, first = locate_blocks(tiles, matrix_rows, ROWS, BLOCKS, stack_unit(q.layout))
    if any_live:
        origin, outer = _origin(source, rows), None
        if q.outer is not None:
            outer = _load_outer(q, matrix, origin, rows)
        ahead = LOAD(q, origin, rows, first, WIDTH)
        for start in range(0, WIDTH, BLOCKS):
            block = start + first
            mask = rows[2] & (block < WIDTH)
            words, scale_bytes = ahead
            ahead = LOAD(q, origin, rows, block + BLOCKS, WIDTH)
            if out.words is not None:
                store_words(out, rows, block, mask, tl.join(words[0], words[1]), WIDTH)
                store_scales(out, rows, block, mask, scale_bytes, WIDTH)
            if out.operand is not None:
                values = decode_codes(words, tl.arange(0, BLOCK)[None, :])
                store_operand(out, rows, block, mask, values, decode_scales(scale_bytes, outer, q.format), WIDTH)
        store_outer(out, rows, first, outer)
    store_padding(out, rows, first, WIDTH, BLOCKS)


@triton.jit
def transpose_rows(
    LOAD: tl.constexpr, q: Stored, source: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, strip_tiles: tl.tensor,
    factors: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`gather_transposed` likewise. Blocks are unpacked along a third axis, so only packed codes cross threads."""
    STEPS: tl.constexpr = (WIDTH + BLOCKS - 1) // BLOCKS
    program, step = tl.program_id(0), tl.arange(0, TILE)[:, None]
    tile, first = program // STEPS, program % STEPS * BLOCKS
    if source is not None and strip_tiles > 0:  # all tiles take one strip of columns before the next
        tile, first = program % strip_tiles, program // strip_tiles * BLOCKS
    matrix, any_live, rows = locate_rows(tiles, matrix_rows, tile, step, TILE, stack_unit(q.layout))
    if tiles is None or any_live:
        origin, outer = _origin(source, rows), None
        if q.outer is not None:
            outer = _load_outer(q, matrix, origin, rows)
        words, scale_bytes = LOAD(q, origin, rows, first + tl.arange(0, BLOCKS)[None, :], WIDTH)
        scales = decode_scales(scale_bytes, outer, q.format)
        if factors is not None:
            scales *= tl.load(factors + rows[0], rows[2], other=0)
        scales = operand_scales(scales, out)
        out += (tile // (RUN // TILE)).to(tl.int64) * (WIDTH * BLOCK * RUN) + tile % (RUN // TILE) * TILE
        values = decode_codes(words, tl.arange(0, BLOCK)[None, None, :]) * scales[:, :, None]
        # Two axes, with the blocks fastest. Given three, Triton 3.8 spreads a block's values over the threads.
        values, at = values.permute(0, 2, 1).reshape(TILE, BLOCK * BLOCKS), tl.arange(0, BLOCK * BLOCKS)[None, :]
        column = (first + at % BLOCKS).to(tl.int64) * BLOCK + at // BLOCKS
        tl.store(out + column * RUN + step, values, first + at % BLOCKS < WIDTH)


@kernel("matrix_rows")
def gather_kernel(
    q: Stored, source: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, out: Sink,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    copy_rows(_load, q, source, tiles, matrix_rows, out, WIDTH, ROWS, BLOCKS)


@kernel("matrix_rows", "strip_tiles")
def gather_transposed_kernel(
    q: Stored, source: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, strip_tiles: tl.tensor, factors: tl.tensor,
    out: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    transpose_rows(_load, q, source, tiles, matrix_rows, strip_tiles, factors, out, WIDTH, RUN, BLOCKS)


def gather(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Quantized:
    shape = gathered_shape(q, source)
    out, tiling = empty_gathered(q, source, groups, outputs), streaming_tiling(shape[-1])
    gather_kernel[(tile_count(shape, groups, q.layout) * TILE_ROWS // tiling["ROWS"],)](
        _stored(q, with_outer=True), source, None if groups is None else groups.tiles, shape[-2], sink(out),
        shape[-1] // BLOCK.value, **tiling,
    )  # fmt: skip
    return out


def gather_transposed(
    q: QTensor, source: Tensor | None, groups: Groups | None, dtype: torch.dtype, factors: Tensor | None = None
) -> Tensor:
    shape = gathered_shape(q, source)
    out, width = q.codes.new_empty(transposed_shape(q, groups), dtype=dtype), shape[-1] // BLOCK.value
    tiles = tile_count(shape, groups, q.layout)
    # Going strip by strip lets a row's other copies hit the L2 cache. Rows that are read once are faster whole.
    strip_tiles = tiles if shape[-2] > q.shape[-2] else 0
    stored = _stored(q, with_outer=q.number_format.power_of_two_scales)
    gather_transposed_kernel[(tiles * cdiv(width, TRANSPOSE_TILING["BLOCKS"]),)](
        stored, source, None if groups is None else groups.tiles, shape[-2], strip_tiles,
        factors, out, width, out.shape[2], **TRANSPOSE_TILING,
    )  # fmt: skip
    return out
