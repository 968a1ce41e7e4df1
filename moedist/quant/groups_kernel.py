"""Kernels of groups.py, and the device code with which other kernels find their rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.formats.floats_device import amax, larger
from moedist.quant.groups import TILE_ROWS, Groups, empty_groups
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

TILE = tl.constexpr(TILE_ROWS)


@triton.jit
def locate_tile(tiles: tl.tensor, tile: tl.tensor, matrix_rows: tl.tensor, UNIT: tl.constexpr = TILE) -> tl.tuple:
    """A tile's group, first row and end row: from `Groups.tiles`, or in a stack of matrices padded to UNIT rows."""
    if tiles is not None:
        group, start, end = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    else:
        per_matrix = tl.cdiv(matrix_rows, UNIT) * (UNIT // TILE)
        group = tile // per_matrix
        start = group * matrix_rows + tile % per_matrix * TILE
        end = tl.minimum(start + TILE, (group + 1) * matrix_rows)
    return group, start, end


@triton.jit
def locate_rows(
    tiles: tl.tensor,
    matrix_rows: tl.tensor,
    run: tl.tensor,
    step: tl.tensor,
    ROWS: tl.constexpr,
    UNIT: tl.constexpr = TILE,
) -> tl.tuple:
    """Locate the run-th stretch of ROWS rows, counting as if every group were padded to whole tiles.

    Returns its group, whether it holds any row, and for each offset in `step` the triple (row, padded row, row exists).
    """
    group, start, end = locate_tile(tiles, run // (TILE // ROWS), matrix_rows, UNIT)
    start += run % (TILE // ROWS) * ROWS
    return group, start < end, ((start + step).to(tl.int64), run.to(tl.int64) * ROWS + step, start + step < end)


@triton.jit
def group_bounds(ends: tl.tensor, group: tl.tensor) -> tl.tuple:
    return tl.load(ends + group - 1, group > 0, other=0), tl.load(ends + group)


@kernel("rows", "tile_count")
def tiles_kernel(
    offsets: tl.tensor, ends_out: tl.tensor, tile_ends_out: tl.tensor, tiles: tl.tensor, rows: tl.tensor,
    tile_count: tl.tensor, G: tl.constexpr, GROUPS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.arange(0, GROUPS)
    ends = tl.load(offsets + group, group < G, other=0)
    starts = tl.load(offsets + group - 1, (group > 0) & (group <= G), other=0)
    ends = tl.associative_scan(tl.minimum(tl.maximum(ends, 0), rows), 0, larger)
    starts = tl.associative_scan(tl.minimum(tl.maximum(starts, 0), rows), 0, larger)
    counts = tl.cdiv(ends - starts, TILE)
    tile_ends = tl.cumsum(counts, 0)
    if tl.program_id(0) == 0:
        tl.store(ends_out + group, ends, group < G)
        tl.store(tile_ends_out + group, tile_ends, group < G)

    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)
    nth = tile[:, None] - (tile_ends - counts)[None, :]
    owns = (nth >= 0) & (nth < counts[None, :])
    start = starts[None, :] + nth * TILE
    end = tl.minimum(start + TILE, ends[None, :])
    tl.store(tiles + 3 * tile, tl.sum(tl.where(owns, group[None, :], 0), 1), tile < tile_count)
    tl.store(tiles + 3 * tile + 1, tl.sum(tl.where(owns, start, 0), 1), tile < tile_count)
    tl.store(tiles + 3 * tile + 2, tl.sum(tl.where(owns, end, 0), 1), tile < tile_count)


@kernel()
def padded_ends_kernel(
    ends: tl.tensor, out: tl.tensor, UNIT: tl.constexpr, G: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    group = tl.arange(0, GROUPS)
    starts, stops = group_bounds(ends, tl.minimum(group, G - 1))
    tl.store(out + group, tl.cumsum(tl.cdiv(stops - starts, UNIT), 0) * UNIT, group < G)


@kernel()
def group_amax_kernel(values: tl.tensor, ends: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    group = tl.program_id(0)
    first, end = group_bounds(ends, group)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(first, end, BLOCK):
        row = start + tl.arange(0, BLOCK)
        largest = larger(largest, tl.abs(tl.load(values + row, row < end, other=0)))
    tl.store(out + group, amax(largest, 0))


@kernel("size", "width")
def clear_tail_kernel(
    buffer: tl.tensor, ends: tl.tensor, size: tl.tensor, width: tl.tensor, G: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first = tl.load(ends + G - 1).to(tl.int64) * width + tl.program_id(0) * BLOCK
    for start in range(first, size, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(buffer + at, 0.0, at < size)


def make_groups(offsets: Tensor, rows: int) -> Groups:
    count, groups = len(offsets), empty_groups(offsets, rows)
    tiles = groups.tiles
    padded = next_power_of_2(count)
    step = max(1, min(64, 2048 // padded))
    tiles_kernel[(tiles.shape[0] // step + 1,)](
        offsets, groups.ends, groups.tile_ends, tiles, rows, tiles.shape[0], count, padded, step
    )
    return groups


def padded_ends(ends: Tensor, unit: int) -> Tensor:
    out = torch.empty_like(ends)
    padded_ends_kernel[(1,)](ends, out, unit, len(ends), next_power_of_2(len(ends)))
    return out


def group_amax(values: Tensor, groups: Groups) -> Tensor:
    out = values.new_empty(len(groups))
    group_amax_kernel[(len(groups),)](values, groups.ends, out, 2048)
    return out


def clear_tail(buffer: Tensor, groups: Groups) -> None:
    if buffer.numel():
        grid = (min(256, cdiv(buffer.numel(), 2048)),)
        clear_tail_kernel[grid](buffer, groups.ends, buffer.numel(), buffer[0].numel(), len(groups), 2048)
