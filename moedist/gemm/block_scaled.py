"""The grouped GEMMs of grouped.py on codes and laid-out scales, as block-scaled tensor cores read them."""

import torch
from torch import Tensor

from moedist.quant.groups import slices_of
from moedist.quant.qtensor import QTensor
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda a, b, dtype, *_: a.codes.new_empty(a.shape[0], b.shape[1], dtype=dtype))
def m_grouped_gemm_fp4(
    a: QTensor, b: QTensor, dtype: torch.dtype, factor: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Compute `m_grouped_gemm` on codes: a [M, K] is in groups of rows, and b [G, N, K] has the same format."""
    assert a.groups is not None
    left, right = a.dequantize(), b.dequantize()
    out = left.new_zeros(len(left), right.shape[1])
    for g, rows in enumerate(a.groups.slices()):
        out[rows] = left[rows] @ right[g].T + (0 if bias is None else bias[g])
    return (out if factor is None else out * factor[:, None]).to(dtype)


@with_kernel(lambda a, b, dtype, *_: a.codes.new_empty(len(a.offsets), a.shape[0], b.shape[0], dtype=dtype))
def k_grouped_gemm_fp4(
    a: QTensor, b: QTensor, dtype: torch.dtype, factor: float = 1.0, earlier: Tensor | None = None
) -> Tensor:
    """Compute `k_grouped_gemm` on codes: a [N, M] and b [K, M] have the same format and the same groups of columns."""
    assert a.column_groups is not None
    left, right, runs = a.dequantize(), b.dequantize(), slices_of(a.column_groups.ends)
    out = factor * torch.stack([left[:, run] @ right[:, run].T for run in runs])
    return (out if earlier is None else out + earlier).to(dtype)
