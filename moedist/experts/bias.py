"""The backward of a bias that each expert adds to its GEMM's result."""

import torch
from torch import Tensor

from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand, gain
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda d_out, groups, *_: d_out.values.new_empty(len(groups), d_out.values.shape[1], dtype=torch.float32))
def bias_backward(
    d_out: Operand, groups: Groups, factor: Tensor | None, mean: float, bias: Tensor | None, dots: Tensor | None
) -> Tensor:
    """Return the bias gradient as float32 [G, N]: mean · Σ factor[r] · d_out[r] over each group's rows.

    Given the `bias` [G, N], it also adds ⟨d_out[r], bias[group of r]⟩, its part of factor's gradient, to `dots` [P].
    """
    rows = d_out.values.float() * gain(d_out.values.dtype) * (1 if d_out.scale is None else d_out.scale[:, None])
    if bias is not None and dots is not None:
        for g, run in enumerate(groups.slices()):
            dots[run] += (rows[run] * bias[g]).sum(1)
    rows = rows if factor is None else rows * factor[:, None]
    return mean * torch.stack([rows[run].sum(0) for run in groups.slices()])
