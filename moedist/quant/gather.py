"""From stored rows to what a grouped GEMM reads: gathered into groups and decoded, along either axis.

With a `source`, row p of the result is row `source[p]` of q, whose scales are plain and whose rows may be strided, as
they are on the wire. Without one, q is already in groups, or is a stack.
"""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant import formats
from moedist.quant.encoded import Encoded, Outputs, gain
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.layout import padded_rows, row_unit
from moedist.quant.qtensor import QTensor
from moedist.sizes import round_up


def gathered_shape(q: QTensor, source: Tensor | None) -> tuple[int, ...]:
    return tuple(q.shape) if source is None else (len(source), q.shape[-1])


def transposed_shape(q: QTensor, groups: Groups | None) -> tuple[int, int, int]:
    """[G, K, padded N] for a stack [G, N, K], and [tiles, K, 128] for groups."""
    if groups is None:
        return q.shape[0], q.shape[2], round_up(q.shape[1], row_unit(q.layout))
    return groups.tile_count, q.shape[1], TILE_ROWS


def _rows(q: QTensor, source: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, plain scales and each row's outer scale."""
    take, outer = slice(None) if source is None else source.long(), q.row_scales()
    return q.codes[take], q.plain_scales()[take], None if outer is None else outer[take].contiguous()


@with_kernel
def gather(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Encoded:
    """The rows in their new order, each with its outer scale. No code changes, so `outputs` has q's format."""
    codes, scales, outer = _rows(q, source)
    return Encoded.of(codes, scales, outputs, groups, q.outer and "row", outer)


@with_kernel
def gather_transposed(
    q: QTensor,
    source: Tensor | None,
    groups: Groups | None,
    dtype: torch.dtype,
    factors: Tensor | None = None,
) -> Tensor:
    """The rows decoded and transposed to `transposed_shape`, for a GEMM that sums over them. Padding is zero.

    FP8 tensor cores need both operands contiguous along the sum. Groups are transposed tile by tile, so that a GEMM's
    loads stay contiguous; spare tiles are not written. Outer scales are left out. Each row is multiplied by its entry
    of `factors`, if given, before it is rounded.
    """
    codes, scales, outer = _rows(q, source)
    factor = (1.0 if factors is None else factors[:, None]) / gain(dtype)
    rows = formats.decode(codes, scales, q.format, None if outer is None else outer[..., None], factor).flatten(0, -2)
    live = slice(None if groups is None else int(groups.ends[-1]))
    batch, width, run = transposed_shape(q, groups)
    padded = rows.new_zeros(batch * run, width)
    padded[padded_rows(gathered_shape(q, source), groups, q.layout, q.device)[live]] = rows[live]
    return padded.view(batch, run, width).mT.contiguous().to(dtype)
