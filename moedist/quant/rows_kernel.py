"""Kernels of rows.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.blocks_device import (
    WARP,
    block_tiling,
    largest_along,
    load_blocks,
    locate_blocks,
    quantizer_tiling,
    streaming_tiling,
)
from moedist.quant.formats.arithmetic_device import BLOCK, four_over_six, outer_scales
from moedist.quant.formats.floats_device import amax, larger
from moedist.quant.formats.layout import tile_count
from moedist.quant.formats.layout_device import stack_unit
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs, Quantized
from moedist.quant.outputs_device import (
    Sink,
    quantize_into,
    sink,
    store_outer,
    store_padding,
    store_scales,
    store_words,
)
from moedist.quant.rows import empty_rows
from moedist.quant.search_device import search_into
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv


@kernel("rows")
def row_amax_kernel(
    x: tl.tensor, out: tl.tensor, last_end: tl.tensor, rows: tl.tensor,
    K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if last_end is not None:
        rows = tl.load(last_end)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + row[:, None] * K + column, (row < rows)[:, None] & (column < K), other=0)
        largest = larger(largest, tl.abs(values.to(tl.float32)))
    tl.store(out + row, amax(largest, 1), row < rows)


@triton.jit
def _clear_tail(
    out: Sink, row: tl.tensor, count: tl.tensor, first: tl.tensor, OWN_OUTER: tl.constexpr,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Zero the codes and scales of these rows past the last group. Laid-out scales have no room for such rows."""
    rows, zeros = (row, row, row < count), tl.zeros_like(first)
    for start in range(0, WIDTH, BLOCKS):
        block = start + first
        store_words(out, rows, block, rows[2] & (block < WIDTH), tl.zeros((first.shape[0], 2), tl.int32), WIDTH)
        if out.layout == "plain":
            store_scales(out, rows, block, rows[2] & (block < WIDTH), zeros, WIDTH)
    if OWN_OUTER:
        store_outer(out, rows, first, 0.0)


@triton.jit
def _load_outer(given: tl.tuple, at: tl.tensor, live: tl.tensor) -> tl.tuple:
    outer_amax = 1.0 if given[2] is None else tl.load(given[2] + at, live, other=1)
    return tl.load(given[0] + at, live, other=1), tl.load(given[1] + at, live, other=1), outer_amax


@kernel("matrix_rows")
def quantize_rows_kernel(
    x: tl.tensor, out: Sink, given: tl.tuple, seed: tl.tensor, tiles: tl.tensor, last_end: tl.tensor,
    matrix_rows: tl.tensor, PER: tl.constexpr, WIDTH: tl.constexpr, SQUARE: tl.constexpr,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """`given` holds the fields of an `Outer` per PER. If they are None per row, each row finds its own."""
    OWN_OUTER: tl.constexpr = PER == "row" and given[0] is None
    group, any_live, rows, first = locate_blocks(tiles, matrix_rows, ROWS, BLOCKS, stack_unit(out.layout))
    row, live = rows[0], rows[2]
    if any_live:
        if OWN_OUTER:
            largest = tl.zeros(first.shape, tl.float32)
            for start in range(0, WIDTH, BLOCKS):
                block = start + first
                largest = larger(largest, amax(load_blocks(x, row * WIDTH + block, live & (block < WIDTH)), 1))
            outer = outer_scales(largest_along(largest, 1, ROWS), out.format)
        elif PER == "row":
            outer = _load_outer(given, row, live)
        elif PER is None:
            outer = 1.0, 1.0, 1.0
        else:
            outer = _load_outer(given, group if PER == "group" else 0, True)
        if four_over_six(out.format) and not SQUARE:
            tl.static_assert(seed is None, "four-over-six rounds to nearest")
            search_into(out, rows, first, x, outer, WIDTH, WIDTH, BLOCKS)
        else:
            for start in range(0, WIDTH, BLOCKS):
                block = start + first
                mask = live & (block < WIDTH)
                values = load_blocks(x, row * WIDTH + block, mask)
                block_amax = largest_along(amax(values, 1), 0, ROWS) if SQUARE else amax(values, 1)
                quantize_into(out, rows, block, mask, values, block_amax, outer, seed, WIDTH, SQUARE)
        if OWN_OUTER:
            store_outer(out, rows, first, outer[1])
    store_padding(out, rows, first, WIDTH, BLOCKS)
    if last_end is not None and tl.load(last_end) + tl.program_id(0) * ROWS < matrix_rows:
        _clear_tail(out, tl.load(last_end) + rows[1], matrix_rows, first, OWN_OUTER, WIDTH, BLOCKS)


def row_amax(x: Tensor, groups: Groups | None = None) -> Tensor:
    out = x.new_empty(x.shape[:-1], dtype=torch.float32)
    columns = 1024 if x.shape[-1] % 1024 == 0 else 256
    rows, last_end = 4096 // columns, None if groups is None else groups.ends[-1:]
    row_amax_kernel[(cdiv(out.numel(), rows),)](x, out, last_end, out.numel(), x.shape[-1], rows, columns)
    return out


def quantize_rows(
    x: Tensor,
    outputs: Outputs,
    groups: Groups | None = None,
    outer: Outer | None = None,
    seed: Tensor | None = None,
    block_rows: int = 1,
) -> Quantized:
    width = x.shape[-1]
    if outer is None:
        outer, tiling = Outer("row"), quantizer_tiling(width, outputs.format)
    elif block_rows > 1:
        tiling = block_tiling(8, 8 * block_rows)
    else:
        tiling = streaming_tiling(width, WARP if outputs.format.four_over_six else 128)
    out = empty_rows(x, outputs, groups, outer)
    tiles = None if groups is None else groups.tiles
    last_end = None if groups is None or outputs.layout is None else groups.ends[-1:]
    quantize_rows_kernel[(tile_count(x.shape, groups, outputs.layout) * TILE_ROWS // tiling["ROWS"],)](
        x, sink(out), (outer.encode, outer.decode, outer.amax), seed, tiles, last_end, x.shape[-2],
        outer.per, width // BLOCK.value, block_rows > 1, **tiling,
    )  # fmt: skip
    return out
