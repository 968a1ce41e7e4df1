"""Kernels of operands.py: those of gemm/operands/gather.py, with loads that know the order of a `Tiled`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.gemm.operands.gather_kernel import TRANSPOSE_TILING, Stored, copy_rows, transpose_rows
from moedist.quant.blocks_device import streaming_tiling
from moedist.quant.formats import BLOCK, NVFP4
from moedist.quant.formats.arithmetic_device import words_of
from moedist.quant.formats.layout import tile_count
from moedist.quant.groups import TILE_ROWS as GROUP_TILE_ROWS
from moedist.quant.outputs import Outputs, Quantized
from moedist.quant.outputs_device import Sink, constant, sink
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv
from moedist.w4a16 import tiled
from moedist.w4a16.operands import empty_transposed, empty_untiled

ROWS, BLOCKS = tl.constexpr(tiled.TILE_ROWS), tl.constexpr(tiled.TILE_COLUMNS // BLOCK)
CODE_BYTES, TILE_BYTES = tl.constexpr(tiled.CODE_BYTES), tl.constexpr(tiled.TILE_BYTES)


@triton.jit
def _load(q: Stored, origin: tl.tensor, rows: tl.tuple, block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    mask, n, b = rows[2] & (block < WIDTH), (origin & ROWS - 1).to(tl.int32), block & BLOCKS - 1
    tile = origin // ROWS * ((WIDTH + BLOCKS - 1) // BLOCKS) + block // BLOCKS
    codes = tl.load(q.codes + tile * (TILE_BYTES // 8) + (n * BLOCKS + b), mask, other=0)
    at = CODE_BYTES + 16 * (n & 7) + 4 * (b >> 1) + 2 * (n >> 3) + (b & 1)
    return words_of(codes), tl.load(q.scales + tile * TILE_BYTES + at, mask, other=0).to(tl.int32)


@kernel("matrix_rows")
def untile_kernel(
    q: Stored, matrix_rows: tl.tensor, out: Sink, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    copy_rows(_load, q, None, None, matrix_rows, out, WIDTH, ROWS, BLOCKS)


@kernel("matrix_rows")
def untile_transposed_kernel(
    q: Stored, matrix_rows: tl.tensor, factors: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    transpose_rows(_load, q, None, None, matrix_rows, 0, factors, out, WIDTH, RUN, BLOCKS)


def _stored(tiles: Tensor, layout: str) -> Stored:
    """`layout` only says to how many rows each matrix is padded."""
    return Stored(tiles.view(torch.int64), None, tiles, None, None, None, constant(NVFP4.name), constant(layout))


def untile(tiles: Tensor, rows: int, columns: int, outputs: Outputs) -> Quantized:
    out, tiling = empty_untiled(tiles, rows, columns, outputs), streaming_tiling(columns)
    layout = outputs.layout or "plain"
    programs = tile_count((tiles.shape[0], rows, columns), None, layout) * GROUP_TILE_ROWS // tiling["ROWS"]
    untile_kernel[(programs,)](_stored(tiles, layout), rows, sink(out), columns // BLOCK, **tiling)
    return out


def untile_transposed(tiles: Tensor, rows: int, columns: int, dtype: torch.dtype, factors: Tensor | None) -> Tensor:
    out, width = empty_transposed(tiles, rows, columns, dtype, factors), columns // BLOCK
    programs = tile_count((tiles.shape[0], rows, columns), None) * cdiv(width, TRANSPOSE_TILING["BLOCKS"])
    untile_transposed_kernel[(programs,)](
        _stored(tiles, "plain"), rows, factors, out, width, out.shape[2], **TRANSPOSE_TILING
    )
    return out
