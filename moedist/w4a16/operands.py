"""Frozen weights as the operands of the training layer's GEMMs, in one pass from their tiles.

Their sizes must be whole blocks, as every quantized recipe's are.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.quant.formats import NVFP4, arithmetic
from moedist.quant.groups import TILE_ROWS
from moedist.quant.outputs import Operand, Outputs, Quantized, gain
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import round_up
from moedist.w4a16.tiled import Tiled


def as_operand(w: Tiled, outputs: Outputs) -> Quantized:
    """The stack [G, N, K] as NVFP4 codes with laid-out scales, or decoded, with its outer scales beside it."""
    outer, scales = ("group", w.outer_scale) if w.outer_scale.ndim == 1 else ("row", w.row_scales().contiguous())
    return replace(untile(w.tiles, w.rows, w.columns, outputs), outer=outer, outer_scale=scales)


def as_transposed_operand(w: Tiled, dtype: torch.dtype) -> Operand:
    """The decoded stack [G, K, N]. Two halves' outer scales lie along the sum, so their ratio goes into the values."""
    peak, factors = w.outer_scale, None
    if peak.ndim == 2:
        peak = peak.abs().amax(1).clamp_min(torch.finfo(torch.float32).tiny)
        factors = (w.row_scales() / peak[:, None]).flatten()
    return Operand(untile_transposed(w.tiles, w.rows, w.columns, dtype, factors)[:, :, : w.rows], peak)


def _plain(tiles: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return Tiled(tiles, tiles.new_empty(0), rows, columns).plain()


def empty_untiled(tiles: Tensor, rows: int, columns: int, outputs: Outputs) -> Quantized:
    return Quantized.empty((tiles.shape[0], rows, columns), tiles, outputs, None, None)


@with_kernel(empty_untiled)
def untile(tiles: Tensor, rows: int, columns: int, outputs: Outputs) -> Quantized:
    """`gather` for the fields of a `Tiled`, without outer scales."""
    return Quantized.of(*_plain(tiles, rows, columns), outputs, None, None, None)


def empty_transposed(tiles: Tensor, rows: int, columns: int, dtype: torch.dtype, factors: Tensor | None) -> Tensor:
    return tiles.new_empty(tiles.shape[0], columns, round_up(rows, TILE_ROWS), dtype=dtype)


@with_kernel(empty_transposed)
def untile_transposed(tiles: Tensor, rows: int, columns: int, dtype: torch.dtype, factors: Tensor | None) -> Tensor:
    """`gather_transposed` for the fields of a `Tiled`. `factors` has an entry for each of the G · N rows."""
    factor = (1.0 if factors is None else factors.view(-1, rows, 1)) / gain(dtype)
    values = arithmetic.decode(*_plain(tiles, rows, columns), NVFP4, None, factor)
    return F.pad(values, (0, 0, 0, -rows % TILE_ROWS)).mT.contiguous().to(dtype)
