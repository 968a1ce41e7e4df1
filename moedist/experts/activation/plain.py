"""The activation h of the pre-activation z, gate half first, and its backward. Rows past the last group are undefined.

The backward takes dh = dy · W₂ without the routing weight w. It recomputes h instead of saving it, and its row dot
product ⟨dh, h⟩ is w's gradient, so the experts' outputs need not be saved either. It takes z as it was saved for
backward: an `Operand` that is z itself, or the result of `narrow`.
"""

from typing import Any

import torch
from torch import Tensor

from moedist.experts.activation import functions
from moedist.quant.formats import E4M3_GAIN
from moedist.quant.formats.floats import E4M3_MAX
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand
from moedist.runtime.kernels import with_kernel

# The smallest amax by which `narrow` scales, so that the scale's reciprocal stays finite.
NARROW_FLOOR = 1e-30


def widen(z: Operand) -> Tensor:
    return z.values if z.scale is None else z.values.float() * (z.scale[:, None] * E4M3_GAIN)


def gradients(z: Operand, dh: Tensor, activation: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the recomputed h, and the gradients dz and dw, in float32 and without the routing weight."""
    (h, slopes), dh = functions.apply(widen(z), activation), dh.float()
    return h, torch.cat([dh * slope for slope in slopes], 1), (dh * h).sum(1)


def hidden_shape(z: Tensor, activation: str) -> tuple[int, int]:
    return z.shape[0], z.shape[1] // functions.PARTS[activation]


def empty_gradients(z: Operand, dh: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(dh), dh.new_empty(z.values.shape), torch.empty_like(weights)


def empty_narrow(z: Tensor, groups: Groups) -> Operand:
    return Operand(torch.empty_like(z, dtype=torch.float8_e4m3fn), z.new_empty(groups.rows, dtype=torch.float32))


@with_kernel(lambda z, _, activation: z.new_empty(hidden_shape(z, activation)))
def activate(z: Tensor, groups: Groups, activation: str) -> Tensor:
    """Apply the activation to z's rows in `groups`, giving h in z's dtype."""
    return functions.apply(z, activation)[0].to(z.dtype)


@with_kernel()
def activate_all(z: Tensor, activation: str) -> Tensor:
    """Apply the activation to every row of z, for small batches that are not sorted into groups."""
    return functions.apply(z, activation)[0].to(z.dtype)


@with_kernel(empty_gradients)
def activate_backward(
    z: Operand, dh: Tensor, weights: Tensor, groups: Groups, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return w·h and w·dz in dh's dtype, and the routing weights' gradient dw in float32."""
    h, dz, d_weights = gradients(z, dh, activation)
    return (h * weights[:, None]).to(dh.dtype), (dz * weights[:, None]).to(dh.dtype), d_weights


@with_kernel(empty_narrow)
def narrow(z: Tensor, groups: Groups) -> Operand:
    """Round z to e4m3 with a scale per row, so that it takes less memory when saved for backward."""
    scale = z.float().abs().amax(1).clamp_min(NARROW_FLOOR) * (1 / E4M3_MAX)
    return Operand((z * scale.reciprocal()[:, None]).to(torch.float8_e4m3fn), scale * (1 / E4M3_GAIN))
