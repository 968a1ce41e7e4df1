"""Kernels of bias.py: a sum for each tile of rows, then one for each group, so that a busy expert is shared out."""

import torch
import triton.language as tl
from torch import Tensor

from moedist.quant.groups import Groups
from moedist.quant.groups_kernel import TILE, group_bounds, locate_rows
from moedist.quant.outputs import Operand, gain
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

COLUMNS, TILES = tl.constexpr(128), tl.constexpr(16)


@kernel()
def sum_tiles_kernel(
    values: tl.tensor, scales: tl.tensor, factor: tl.tensor, bias: tl.tensor, dots: tl.tensor, tiles: tl.tensor,
    sums: tl.tensor, GAIN: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    group, any_live, rows = locate_rows(tiles, 0, tile, tl.arange(0, TILE)[:, None], TILE)
    if any_live:
        row, live = rows[0], rows[2]
        scale = GAIN if scales is None else tl.load(scales + row, live, other=0) * GAIN
        weight = scale if factor is None else tl.load(factor + row, live, other=0) * scale
        dot = tl.zeros((TILE, 1), tl.float32)
        for start in range(0, N, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(values + row * N + column, live & (column < N), other=0.0).to(tl.float32)
            tl.store(sums + tile * N + column, tl.sum(x * weight, 0, keep_dims=True), column < N)
            if bias is not None:
                dot += tl.sum(x * tl.load(bias + group * N + column, column < N, other=0), 1, keep_dims=True)
        if bias is not None:
            tl.store(dots + row, tl.load(dots + row, live) + dot * scale, live)


@kernel()
def sum_groups_kernel(sums: tl.tensor, tile_ends: tl.tensor, out: tl.tensor, mean: tl.tensor, N: tl.constexpr) -> None:
    group, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = group_bounds(tile_ends, group)
    total = tl.zeros((TILES, COLUMNS), tl.float32)
    for start in range(first, end, TILES):
        tile = (start + tl.arange(0, TILES)[:, None]).to(tl.int64)
        total += tl.load(sums + tile * N + column[None, :], (tile < end) & (column < N)[None, :], other=0)
    tl.store(out + group * N + column, tl.sum(total, 0) * mean, column < N)


def bias_backward(
    d_out: Operand, groups: Groups, factor: Tensor | None, mean: float, bias: Tensor | None, dots: Tensor | None
) -> Tensor:
    values, width = d_out.values, d_out.values.shape[1]
    sums, out = (values.new_empty(rows, width, dtype=torch.float32) for rows in (groups.tile_count, len(groups)))
    sum_tiles_kernel[(groups.tile_count,)](
        values, d_out.scale, factor, bias, dots, groups.tiles, sums, gain(values.dtype), width, num_warps=8
    )
    sum_groups_kernel[len(groups), cdiv(width, COLUMNS.value)](sums, groups.tile_ends, out, mean, width)
    return out
