"""From stored 4-bit rows to what a grouped GEMM reads: gathered into groups and decoded, along either axis.

With a `source`, row p of the result is row `source[p]` of q, whose scales are plain and whose rows may be strided, as
they are on the wire. Without one, q is already in groups, or is a stack.
"""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant.encoded import Encoded, Outputs, decode_operand
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.layout import padded_rows, tile_count
from moedist.quant.qtensor import QTensor
from moedist.sizes import round_up


def gathered_shape(q: QTensor, source: Tensor | None) -> tuple[int, ...]:
    return tuple(q.shape) if source is None else (len(source), q.shape[-1])


def transposed_shape(shape: tuple[int, ...], groups: Groups | None) -> tuple[int, int, int]:
    """[G, K, padded N] for a stack [G, N, K], and [tiles, K, 128] for groups."""
    if groups is None:
        return shape[0], shape[2], round_up(shape[1], TILE_ROWS)
    return tile_count(shape, groups), shape[1], TILE_ROWS


def _take(part: Tensor, source: Tensor | None) -> Tensor:
    return part if source is None else part.index_select(0, source)


@with_kernel
def gather(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Encoded:
    """The rows in their new order, each with its outer scale. No code changes."""
    codes, scales, outer_scale = (_take(part, source) for part in (q.codes, q.plain_scales(), q.row_scales()))
    return Encoded.of(codes, scales, outer_scale.contiguous(), outputs, groups)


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
    shape = gathered_shape(q, source)
    codes, scales = (_take(part, source).flatten(0, -2) for part in (q.codes, q.plain_scales()))
    factor = 1.0 if factors is None else factors[:, None]
    live = slice(None if groups is None else int(groups.ends[-1]))
    batch, width, run = transposed_shape(shape, groups)
    padded = torch.zeros(batch * run, width, dtype=torch.float32, device=q.device)
    padded[padded_rows(shape, groups, q.device)[live]] = decode_operand(codes, scales, dtype, factor)[live].float()
    return padded.view(batch, run, width).mT.contiguous().to(dtype)
