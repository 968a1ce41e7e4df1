"""The two grouped GEMMs of an expert layer. Sums are float32, and every scale is applied to the sum.

As in DeepGEMM, the groups of an M-grouped GEMM split the result's rows, and those of a K-grouped one split the sum.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moedist.gemm.low_rank import add_term
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.outputs import Operand, gain
from moedist.runtime.kernels import with_kernel


def joint_gain(a: Operand, b: Operand) -> float:
    return gain(a.values.dtype) * gain(b.values.dtype)


@with_kernel(lambda a, b, groups, dtype, *_: a.values.new_empty(groups.rows, b.values.shape[1], dtype=dtype))
def m_grouped_gemm(
    a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, factor: Tensor | None = None,
    bias: Tensor | None = None, term: tuple[Tensor, Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """out[r] = factor[r] · (a[r] · b[g]ᵀ + bias[g]) for r in group g: the forward and the dgrad.

    a is [M, K], b [G, N, K] and bias contiguous [G, N]. a's scale is per row [M], and b's per group [G] or per row
    [G, N]. b may be a transposed view unless it is e4m3. The tail of the result is undefined.

    A `term` is the `shrunk` and `b` of `expand_into`. It is added as there, but before the one rounding.
    """
    out = torch.zeros(groups.rows, b.values.shape[1], dtype=torch.float32, device=a.device)
    for g, rows in enumerate(groups.slices()):
        out[rows] = a.values[rows].float() @ b.values[g].float().T
        out[rows] *= joint_gain(a, b) * (1 if b.scale is None else b.scale[g])
        if a.scale is not None:
            out[rows] *= a.scale[rows, None]
        if bias is not None:
            out[rows] += bias[g]
    out = out if factor is None else out * factor[:, None]
    if term is not None:
        add_term(out, *term, groups, factor, dtype)
    return out.to(dtype)


def _empty_sums(a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, *_: Any) -> Tensor:
    return a.values.new_empty(len(groups), a.values.shape[1], b.values.shape[1], dtype=dtype)


@with_kernel(_empty_sums)
def k_grouped_gemm(
    a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, factor: float = 1.0, earlier: Tensor | None = None
) -> Tensor:
    """out[g] = earlier[g] + factor · Σ a[r]ᵀ · b[r] over the rows of group g, as [G, N, K]: the wgrad.

    The operands are rows, [M, N] and [M, K], or tiles as from `gather_transposed`. Their scales are per group [G].
    An empty group adds zeros. `earlier` is contiguous float32, and a float32 result may overwrite it.
    """
    left, right = a.values.float(), b.values.float()
    width = left.shape[1], right.shape[1]
    if left.ndim == 3:
        left, right = (tiles.mT.flatten(0, 1) for tiles in (left, right))
        groups = replace(groups, ends=groups.tile_ends * TILE_ROWS)
    out = torch.empty(len(groups), *width, dtype=torch.float32, device=a.device)
    for g, rows in enumerate(groups.slices()):
        out[g] = left[rows].T @ right[rows]
        for per_group in (a.scale, b.scale):
            if per_group is not None and rows.start < rows.stop:
                out[g] *= per_group[g]
    out *= factor * joint_gain(a, b)
    return (out if earlier is None else out + earlier).to(dtype)
