"""Permute quantized rows into their groups and decode them, as they are or transposed, for a grouped GEMM to read.

With a `source`, row p of the result is row `source[p]` of q, whose scales are plain and whose rows may be strided, as
they are on the wire. Without one, q is already in groups, or is a stack.
"""

import torch
from torch import Tensor

from moedist.quant.formats import arithmetic
from moedist.quant.formats.layout import padded_rows, row_unit
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.outputs import Outputs, Quantized, gain
from moedist.quant.qtensor import QTensor
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import round_up


def gathered_shape(q: QTensor, source: Tensor | None) -> tuple[int, ...]:
    return tuple(q.shape) if source is None else (source.shape[0], q.shape[-1])


def transposed_shape(q: QTensor, groups: Groups | None) -> tuple[int, int, int]:
    """The shape of `gather_transposed`'s result: [G, K, padded N] for a stack [G, N, K], [tiles, K, 128] for groups."""
    if groups is None:
        return q.shape[0], q.shape[2], round_up(q.shape[1], row_unit(q.layout))
    return groups.tile_count, q.shape[1], TILE_ROWS


def _rows(q: QTensor, source: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the codes, the plain scales and the outer scale of each row that `source` selects."""
    take, outer = slice(None) if source is None else source.long(), q.row_scales()
    return q.codes[take], q.plain_scales()[take], None if outer is None else outer[take].contiguous()


def empty_gathered(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Quantized:
    return Quantized.empty(gathered_shape(q, source), q.codes, outputs, groups, q.outer and "row")


@with_kernel(empty_gathered)
def gather(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Quantized:
    """Permute the rows, each with its outer (global) scale. No code changes, so `outputs` must have q's format."""
    codes, scales, outer = _rows(q, source)
    return Quantized.of(codes, scales, outputs, groups, q.outer and "row", outer)


@with_kernel(lambda q, _, groups, dtype, *__: q.codes.new_empty(transposed_shape(q, groups), dtype=dtype))
def gather_transposed(
    q: QTensor,
    source: Tensor | None,
    groups: Groups | None,
    dtype: torch.dtype,
    factors: Tensor | None = None,
) -> Tensor:
    """Decode the rows and transpose them to `transposed_shape`, for a GEMM that sums over them. Padding is zero.

    FP8 tensor cores need both operands contiguous along the sum. Groups are transposed tile by tile, so that a GEMM's
    loads stay contiguous; spare tiles are not written. Outer scales are left out. Each row is multiplied by its entry
    of `factors`, if given, before it is rounded.
    """
    codes, scales, outer = _rows(q, source)
    factor = (1.0 if factors is None else factors[:, None]) / gain(dtype)
    rows = arithmetic.decode(
        codes, scales, q.number_format, None if outer is None else outer[..., None], factor
    ).flatten(0, -2)
    live = slice(None if groups is None else int(groups.ends[-1]))
    batch, width, run = transposed_shape(q, groups)
    padded = rows.new_zeros(batch * run, width)
    padded[padded_rows(gathered_shape(q, source), groups, q.layout, q.device)[live]] = rows[live]
    return padded.view(batch, run, width).mT.contiguous().to(dtype)
