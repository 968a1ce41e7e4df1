"""Quantization of a contiguous matrix or stack, in one pass once any shared amax is known."""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant import nvfp4
from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.groups import Groups
from moedist.quant.noise import noise_like
from moedist.quant.qtensor import per_row


@with_kernel
def row_amax(x: Tensor) -> Tensor:
    """float32 [..., N], the largest magnitude in each row of x [..., N, K]. NaN wins."""
    return x.abs().amax(-1).float()


@with_kernel
def encode(
    x: Tensor,
    outputs: Outputs,
    groups: Groups | None = None,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
    block_rows: int = 1,
) -> Encoded:
    """Quantize x [..., N, K] to NVFP4.

    `amax` is the tensor's [] or each group's or matrix's; without it, each row has its own outer scale. A `seed` from
    `draw_seed` makes the rounding stochastic.
    """
    rows = x.float().flatten(0, -2)
    if amax is None:
        outer_amax = rows.abs().amax(-1)
    else:
        outer_amax = per_row(amax, "group" if amax.ndim else "tensor", x.shape, groups).flatten()
    parts = *nvfp4.encode(rows, outer_amax, block_rows, noise_like(rows, seed)), nvfp4.outer_scales(outer_amax)[1]
    codes, scales, outer_scale = (torch.unflatten(part, 0, x.shape[:-1]) for part in parts)
    out = Encoded.of(codes, scales, outer_scale, outputs, groups)
    return out if amax is None else out.with_outer(nvfp4.outer_scales(amax)[1])
