"""SwiGLU and its backward on the pre-activation z [P, 2I], gate half first: plain, or fused with quantization.

The backward takes dh = dy · W₂ without the routing weight w. It recomputes h instead of keeping it, and its row dot
product ⟨dh, h⟩ is w's gradient, so the experts' outputs need not be kept either. Results in the tail are undefined.
"""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant.encode import encode
from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.groups import Groups


def _swiglu(z: Tensor) -> Tensor:
    gate, up = z.float().chunk(2, 1)
    return gate * gate.sigmoid() * up


def _swiglu_backward(z: Tensor, dh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (gate, up), dh = z.float().chunk(2, 1), dh.float()
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    h = silu * up
    return h, torch.cat([dh * up * (sigmoid + silu * (1 - sigmoid)), dh * silu], 1), (dh * h).sum(1)


@with_kernel
def activate(z: Tensor, groups: Groups) -> Tensor:
    """h, in z's dtype."""
    return _swiglu(z).to(z.dtype)


@with_kernel
def activate_backward(z: Tensor, dh: Tensor, weights: Tensor, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    """w·h and w·dz in z's dtype, and dw in float32."""
    h, dz, d_weights = _swiglu_backward(z, dh)
    return (h * weights[:, None]).to(z.dtype), (dz * weights[:, None]).to(z.dtype), d_weights


@with_kernel
def activate_quantized(z: Tensor, groups: Groups, outputs: Outputs) -> Encoded:
    """h in NVFP4, with an outer scale per row."""
    return encode(_swiglu(z), outputs, groups)


@with_kernel
def activate_backward_quantized(
    z: Tensor, dh: Tensor, groups: Groups, h_outputs: Outputs, dz_outputs: Outputs, seed: Tensor | None
) -> tuple[Encoded, Encoded, Tensor]:
    """The forward's h again, dz rounded stochastically if there is a seed, and dw.

    Neither h nor dz includes w, which is a row factor and so can wait beside the outer scale.
    """
    h, dz, d_weights = _swiglu_backward(z, dh)
    return encode(h, h_outputs, groups), encode(dz, dz_outputs, groups, seed=seed), d_weights
