"""Kernels of permute.py."""

import triton
import triton.language as tl
from torch import Tensor

from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2


@triton.jit
def _block(count: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], and which of each exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, row < count, column < K


@kernel("count")
def permute_kernel(
    rows: tl.tensor, source: tl.tensor, out: tl.tensor, count: tl.tensor,
    STRIDE: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pair, column, live, real = _block(count, K, ROWS, COLUMNS)
    row = tl.load(source + pair, live, other=-1).to(tl.int64)
    tl.store(out + pair * K + column, tl.load(rows + row * STRIDE + column, (row >= 0) & real, other=0), live & real)


def _tiling(rows: Tensor, count: int, widest: int, elements: int) -> tuple[tuple[int, int], dict[str, int]]:
    width = rows.shape[1]
    columns = min(widest, next_power_of_2(width))
    step = elements // columns
    grid = cdiv(count, step), cdiv(width, columns)
    return grid, {"STRIDE": rows.stride(0), "K": width, "ROWS": step, "COLUMNS": columns}


def permute(rows: Tensor, source: Tensor) -> Tensor:
    out = rows.new_empty(source.shape[0], rows.shape[1])
    # All rows take one narrow strip of columns before the next, so that a row's other copies find it in the L2 cache.
    grid, tile = _tiling(rows, out.shape[0], 512 // rows.itemsize, 8192 // rows.itemsize)
    permute_kernel[grid](rows, source, out, out.shape[0], **tile)
    return out
