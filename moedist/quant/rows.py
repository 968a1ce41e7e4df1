"""Quantization along the rows of a contiguous matrix or stack, in one pass once any shared amax is known."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.quant.formats import arithmetic
from moedist.quant.formats.rounding import noise_like
from moedist.quant.groups import Groups, group_amax
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs, Quantized
from moedist.quant.qtensor import per_row
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda x, *_: x.new_empty(x.shape[:-1], dtype=torch.float32))
def row_amax(x: Tensor, groups: Groups | None = None) -> Tensor:
    """Return the float32 amax of each row of x [..., N, K]. NaN propagates; rows past the last group are undefined."""
    return x.abs().amax(-1).float()


def amax_per_group(x: Tensor, groups: Groups | None) -> Tensor:
    """Return the amax of each group of rows, or of each matrix of a stack."""
    rows = row_amax(x, groups)
    if groups is not None:
        return group_amax(rows, groups)
    return rows.amax(-1) if rows.shape[-1] else rows.new_zeros(rows.shape[:-1])


def overall(amax: Tensor) -> Tensor:
    """The largest of any number of amaxes, as a scalar."""
    return F.pad(amax.flatten(), (0, 1)).amax()


def empty_rows(
    x: Tensor, outputs: Outputs, groups: Groups | None = None, outer: Outer | None = None, *_: Any, **__: Any
) -> Quantized:
    outer = outer or Outer("row")
    return Quantized.empty(x.shape, x, outputs, groups, outer.per, outer.decode)


@with_kernel(empty_rows)
def quantize_rows(
    x: Tensor,
    outputs: Outputs,
    groups: Groups | None = None,
    outer: Outer | None = None,
    seed: Tensor | None = None,
    block_rows: int = 1,
) -> Quantized:
    """Quantize x [..., N, K] along K. Rows past the last group get zero codes and scales.

    Without `outer`, each row gets an outer scale from its own amax. A `seed` from `draw_seed` makes the rounding
    stochastic.
    """
    rows = x.float().flatten(0, -2)
    if outer is None:
        amax = x.abs().amax(-1).float()
        row_encode, row_decode = arithmetic.outer_scales(amax, outputs.format)
        row_decode = row_decode if groups is None else groups.without_tail(row_decode[:, None])[:, 0]
        outer = Outer("row", row_encode, row_decode, amax)
    by_row = [
        rows.new_ones(()) if part is None else per_row(part, outer.per, x.shape, groups).reshape(-1, 1)
        for part in (outer.encode, outer.decode, outer.amax)
    ]
    options = outputs.scale_rounding, block_rows, noise_like(rows, seed)
    parts = arithmetic.encode(rows, outputs.format, by_row, *options)
    codes, scales = (torch.unflatten(part, 0, x.shape[:-1]) for part in parts)
    return Quantized.of(codes, scales, outputs, groups, outer.per, outer.decode)
