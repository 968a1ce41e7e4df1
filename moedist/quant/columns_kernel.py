"""Kernels of columns.py. A program takes COLUMNS columns of one tile of 128 rows.

A thread reads a *run* of 16 rows in WIDE columns, so the transpose, rotation and packing need no other thread. Its
neighbours take the next rows of the same columns. A warp thus reads and writes whole 32-byte sectors: with half
sectors written, the kernel takes nearly twice as long.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.blocks_device import largest_along, store_blocks
from moedist.quant.columns import HADAMARD_SIGNS, Columns, empty_tiles, empty_transpose, scale_unit
from moedist.quant.formats.arithmetic import SCALE_CARRIES
from moedist.quant.formats.arithmetic_device import (
    BLOCK,
    decode_codes,
    decode_scales,
    encode,
    threads_per_scale,
    words_of,
)
from moedist.quant.formats.floats_device import amax, larger
from moedist.quant.formats.layout import LAYOUTS, tile_count
from moedist.quant.formats.layout_device import padded_height, scale_offset
from moedist.quant.formats.rounding_device import noise_at
from moedist.quant.groups import TILE_ROWS, Groups, group_amax
from moedist.quant.groups_kernel import TILE, group_bounds, locate_tile
from moedist.quant.outer import Outer
from moedist.quant.outputs import Operand, Outputs
from moedist.quant.outputs_device import constant, operand_scales
from moedist.quant.qtensor import QTensor
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.kernels.shapes_device import halves
from moedist.runtime.sizes import cdiv, round_up

COLUMNS, WIDE = tl.constexpr(64), tl.constexpr(4)
RUNS = tl.constexpr(TILE_ROWS // BLOCK.value)
SECTOR = tl.constexpr(4)  # the runs whose codes fill one 32-byte memory sector
NEGATED = tl.constexpr(sum(1 << row for row, sign in enumerate(HADAMARD_SIGNS) if sign == "-"))
OPTIONS = {"num_warps": COLUMNS.value // WIDE.value * RUNS.value // 32, "enable_fp_fusion": False}


class Transpose(NamedTuple):
    """A transposed `QTensor` as a kernel argument. The ends are None for a stack; format and layout are constants."""

    codes: Any
    scales: Any
    row_ends: Any
    ends: Any
    scale_ends: Any
    format: Any
    layout: Any


def _transpose(q: QTensor, codes: torch.dtype) -> Transpose:
    groups = q.column_groups
    ends: tuple[Any, Any, Any] = (
        (None, None, None) if groups is None else (groups.rows.ends, groups.ends, groups.scale_ends)
    )
    return Transpose(q.codes.flatten().view(codes), q.scales, *ends, constant(q.format), constant(q.layout))


@triton.jit
def _locate(C: tl.constexpr) -> tl.tuple:
    """This program's tile, and each thread's first column and its run of 16 rows in the tile."""
    PROGRAMS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    thread = tl.arange(0, COLUMNS // WIDE * RUNS)
    return tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS * COLUMNS + thread // RUNS * WIDE, thread % RUNS


@triton.jit
def _load_runs(
    x: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, FIRST: tl.constexpr = 0, STEP: tl.constexpr = 1
) -> tl.tensor:
    """Load 16 rows from each of the pointers x [T, n], as float32 [T, n × 16]. Rows from `count` on are zero.

    Each row is a load of its own, because Triton would spread one load of them all over the threads in its own way.
    It recurses on every STEP-th row from FIRST.
    """
    if STEP == BLOCK:
        values = tl.load(x + FIRST * STRIDE, count > FIRST, other=0.0).to(tl.float32)
    else:
        even = _load_runs(x, count, STRIDE, FIRST, 2 * STEP)
        values = tl.join(even, _load_runs(x, count, STRIDE, FIRST + STEP, 2 * STEP))
        values = tl.reshape(values, (x.shape[0], x.shape[1] * BLOCK // STEP))
    return values


@triton.jit
def _split_runs(values: tl.tensor) -> tl.tuple:
    """Split [T, n × 16] into n tensors [T, 16]."""
    if values.shape[1] == BLOCK:
        runs = (values,)
    else:
        first, second = halves(values)
        runs = _split_runs(first) + _split_runs(second)
    return runs


@triton.jit
def _rotate(values: tl.tensor) -> tl.tensor:
    negated = tl.full((1, BLOCK), NEGATED, tl.int32) >> tl.arange(0, BLOCK)[None, :] & 1
    values = values * tl.where(negated == 1, -0.25, 0.25) + 0.0
    for _ in tl.static_range(4):
        first, second = halves(values)
        values = tl.reshape(tl.join(first + second, first - second), values.shape)
    return values


@triton.jit
def _values(
    x: tl.tensor, factors: tl.tensor, row: tl.tensor, count: tl.tensor, first: tl.tensor,
    HADAMARD: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load, scale and rotate a run [T, 16] for each of a thread's columns. Rows from `count` on are padding."""
    columns = first[:, None] + tl.arange(0, WIDE)[None, :]
    loaded = _split_runs(_load_runs(x + row[:, None] * C + columns, tl.where(columns < C, count[:, None], 0), C))
    if factors is not None:
        row_factors = _load_runs(factors + row[:, None], count[:, None], 1)
    runs: tl.tuple = ()
    for i in tl.static_range(WIDE):
        values = loaded[i]
        if factors is not None:
            values = tl.where((first + i < C)[:, None], values * row_factors, 0.0)
        if HADAMARD:
            values = _rotate(values).to(x.dtype.element_ty).to(tl.float32)
        runs += (values,)
    return runs


@triton.jit
def _largest(runs: tl.tuple) -> tl.tensor:
    """Each thread's amax."""
    largest = amax(runs[0], 1)
    for i in tl.static_range(1, WIDE):
        largest = larger(largest, amax(runs[i], 1))
    return largest


@triton.jit
def _square_amax(runs: tl.tuple) -> tl.tensor:
    """For each thread, the amax of its 16×16 block."""
    grid = tl.reshape(_largest(runs), (COLUMNS // BLOCK, BLOCK // WIDE, RUNS))
    return tl.broadcast_to(tl.reduce(grid, 1, larger, keep_dims=True), grid.shape).reshape(COLUMNS // WIDE * RUNS)


@triton.jit
def _place(
    q: Transpose, group: tl.tensor, start: tl.tensor, matrix_rows: tl.tensor, width: tl.tensor,
    UNIT: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Locate a tile in the result, counting in runs of 16 values.

    Returns the tile's start within its group; the group's start and length in the codes, whose rows are `width` long;
    and the group's start and length in laid-out scales.
    """
    if q.ends is None:
        length, scales_length = matrix_rows // BLOCK, tl.cdiv(matrix_rows, UNIT) * (UNIT // BLOCK)
        within, first, scales_first = start - group * matrix_rows, group.to(tl.int64) * C * width, group * scales_length
    else:
        first, end = group_bounds(q.ends, group)
        scales_first, scales_end = group_bounds(q.scale_ends, group)
        within = start - group_bounds(q.row_ends, group)[0]
        length, scales_length = (end - first) // BLOCK, (scales_end - scales_first) // BLOCK
        first, scales_first = (first // BLOCK).to(tl.int64), scales_first // BLOCK
    return within // BLOCK, first, length, scales_first.to(tl.int64), scales_length


@triton.jit
def _scale_at(
    q: Transpose, place: tl.tuple, column: tl.tensor, run: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The address of the block scale for one run of one column, in the group that `place` describes."""
    SHARED: tl.constexpr = threads_per_scale(q.format)
    if q.layout == "plain":
        offset = (place[1] + column.to(tl.int64) * width + run) // SHARED
    else:
        offset = scale_offset(column.to(tl.int64), run // SHARED, place[4] // SHARED, q.layout)
        offset += place[3] // SHARED * padded_height(C, q.layout)
    return q.scales + offset


@triton.jit
def _clear_tail(
    q: Transpose, run: tl.tensor, column: tl.tensor, width: tl.tensor, scales_width: tl.tensor,
    G: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Zero the run-th codes and scales past the last group."""
    SHARED: tl.constexpr = threads_per_scale(q.format)
    HEIGHT: tl.constexpr = padded_height(C, q.layout)
    at, scales_at = tl.load(q.ends + G - 1) // BLOCK + run, tl.load(q.scale_ends + G - 1) // BLOCK + run
    index = column.to(tl.int64) * width + at
    tl.store(q.codes + 2 * index[:, None] + tl.arange(0, 2)[None, :], 0, ((at < width) & (column < C))[:, None])
    index = index // SHARED if q.layout == "plain" else scales_at.to(tl.int64) // SHARED * HEIGHT + column
    tl.store(q.scales + index, 0, (scales_at < scales_width) & (column < HEIGHT))


@kernel("matrix_rows")
def columns_amax_kernel(
    x: tl.tensor, factors: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, out: tl.tensor,
    HADAMARD: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    tile, first, run = _locate(C)
    _, start, end = locate_tile(tiles, tile, matrix_rows)
    row = start + run * BLOCK
    runs = _values(x, factors, row.to(tl.int64), end - row, first, HADAMARD, C)
    tl.store(out + tl.program_id(0), amax(_largest(runs), 0))


@kernel("matrix_rows", "tile_count", "width", "scales_width")
def quantize_columns_kernel(
    x: tl.tensor, factors: tl.tensor, q: Transpose, outer: tl.tuple, seed: tl.tensor, tiles: tl.tensor,
    matrix_rows: tl.tensor, tile_count: tl.tensor, width: tl.tensor, scales_width: tl.tensor,
    OUTER_STRIDE: tl.constexpr, HADAMARD: tl.constexpr, SQUARE: tl.constexpr, CARRY: tl.constexpr, UNIT: tl.constexpr,
    G: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """`width` and `scales_width` are the row lengths of the codes and of the scales, in runs of 16 values."""
    HEIGHT: tl.constexpr = padded_height(C, q.layout)
    tile, first, tile_run = _locate(HEIGHT)
    group, start, end = locate_tile(tiles, tl.minimum(tile, tile_count - 1), matrix_rows)
    if (start < end) & (tile < tile_count):
        place = _place(q, group, start, matrix_rows, width, UNIT, C)
        run, span = place[0] + tile_run, tl.cdiv(place[2], RUNS) * RUNS
        if q.ends is not None:
            # A group may start within a sector. Its tiles then move back to the sector's start, and wrap round its end.
            run -= (place[1] % SECTOR).to(tl.int32)
            run, end = tl.where(run < 0, run + span, run), tl.load(q.row_ends + group)
        row = start + (run - place[0]) * BLOCK
        scales = 1.0, 1.0
        if outer[0] is not None:
            scales = tl.load(outer[0] + group * OUTER_STRIDE), tl.load(outer[1] + group * OUTER_STRIDE)
        runs = _values(x, factors, row.to(tl.int64), end - row, first, HADAMARD, C)
        for i in tl.static_range(WIDE):
            column, block_amax = first + i, _square_amax(runs) if SQUARE else amax(runs[i], 1)
            if threads_per_scale(q.format) == 2:
                block_amax = largest_along(block_amax, 1, block_amax.shape[0] // 2)
            index, noise = place[1] + column.to(tl.int64) * width + run, None
            if seed is not None:  # the noise depends on the position in the result, as in the reference
                noise = (
                    noise_at(seed, group * C + column, run)
                    if q.ends is None
                    else noise_at(seed, column, place[1] + run)
                )
            words, scale_bytes, _, _ = encode(runs[i], block_amax, scales, noise, q.format, CARRY)
            at = 2 * index[:, None] + tl.arange(0, 2)[None, :]
            tl.store(q.codes + at, words, ((column < C) & (run < place[2]))[:, None])
            mine = (column < HEIGHT) & (run % threads_per_scale(q.format) == 0)
            tl.store(_scale_at(q, place, column, run, width, C), scale_bytes.to(tl.uint8), mine & (run < place[4]))
            if UNIT > TILE:  # the padding may reach a tile further
                beyond = (run + RUNS >= span) & (run + RUNS < place[4])
                tl.store(_scale_at(q, place, column, run + RUNS, width, C), 0, mine & beyond)
    if q.ends is not None and tl.load(q.ends + G - 1) // BLOCK + tile * RUNS < tl.maximum(width, scales_width):
        for i in range(WIDE):
            _clear_tail(q, tile * RUNS + tile_run, first + i, width, scales_width, G, C)


@kernel("width")
def decode_columns_kernel(
    q: Transpose, outer: tl.tensor, tiles: tl.tensor, out: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> None:
    tile, first, tile_run = _locate(C)
    group, start, end = locate_tile(tiles, tile, 0)
    if start < end:
        place = _place(q, group, start, 0, width, 0, C)
        run, outer_scale = place[0] + tile_run, None
        if outer is not None:
            outer_scale = tl.load(outer + group)
        for i in range(WIDE):
            column = first + i
            mask = (column < C) & (run < place[2])
            codes = tl.load(q.codes + place[1] + column.to(tl.int64) * width + run, mask, other=0)
            scale_bytes = tl.load(_scale_at(q, place, column, run, width, C), mask, other=0).to(tl.int32)
            values = decode_codes(words_of(codes), tl.arange(0, BLOCK)[None, :])
            values *= operand_scales(decode_scales(scale_bytes, outer_scale, q.format), out)[:, None]
            store_blocks(out, (tile.to(tl.int64) * C + column) * RUNS + tile_run, values, column < C)


def _programs(columns: int) -> int:
    """The number of programs that share one tile's columns."""
    return cdiv(columns, COLUMNS.value)


def _tiles(groups: Groups | None) -> Tensor | None:
    return None if groups is None else groups.tiles


def columns_amax(values: Columns) -> Tensor:
    x, groups = values.x, values.groups
    if x.numel() == 0:
        return x.new_zeros(x.shape[:-2] if groups is None else (len(groups),), dtype=torch.float32)
    parts = x.new_empty(tile_count(x.shape, groups), _programs(x.shape[-1]), dtype=torch.float32)
    columns_amax_kernel[(parts.numel(),)](
        x, values.factors, _tiles(groups), x.shape[-2], parts, values.hadamard, x.shape[-1], **OPTIONS
    )
    if groups is None:
        return parts.view(*x.shape[:-2], -1).amax(-1)
    return group_amax(parts.amax(1), Groups(groups.tile_ends, groups.tile_ends, groups.tiles, parts.shape[0]))


def quantize_columns(
    values: Columns, outputs: Outputs, outer: Outer, seed: Tensor | None = None, block_rows: int = 1
) -> QTensor:
    x, groups, q = values.x, values.groups, empty_transpose(values, outputs, outer)
    unit, height = scale_unit(q.number_format, q.layout), round_up(x.shape[-1], LAYOUTS[q.layout].rows)
    if groups is None and q.layout == "plain":
        unit = BLOCK.value
    tiles, width = tile_count(x.shape, groups), q.shape[-1] // BLOCK.value
    scales_width = 0 if groups is None else math.prod(q.scales.shape) // height * threads_per_scale(q.format)
    quantize_columns_kernel[(max(tiles, cdiv(scales_width, RUNS.value)) * _programs(height),)](
        x, values.factors, _transpose(q, torch.int32), (outer.encode, outer.decode), seed, _tiles(groups),
        x.shape[-2], tiles, width, scales_width, int(outer.per == "group"), values.hadamard, block_rows > 1,
        SCALE_CARRIES[outputs.scale_rounding], unit, 0 if groups is None else len(groups), x.shape[-1], **OPTIONS,
    )  # fmt: skip
    return q


def decode_columns(q: QTensor, dtype: torch.dtype) -> Operand:
    assert q.column_groups is not None
    groups, (columns, width), out = q.column_groups.rows, q.shape, empty_tiles(q, dtype)
    decode_columns_kernel[(groups.tile_count * _programs(columns),)](
        _transpose(q, torch.int64), out.scale, groups.tiles, out.values, width // BLOCK.value, columns, **OPTIONS
    )
    return out
