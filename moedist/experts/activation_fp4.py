"""The activation and its backward (see activation.py), fused with grouped quantization."""

from torch import Tensor

from moedist.backend import with_kernel
from moedist.experts import nonlinearity
from moedist.experts.activation import gradients
from moedist.quant.encode import encode
from moedist.quant.encoded import Encoded, Operand, Outputs
from moedist.quant.groups import Groups


@with_kernel
def activate_fp4(z: Tensor, groups: Groups, activation: str, outputs: Outputs) -> Encoded:
    """h, with an outer scale per row."""
    return encode(nonlinearity.apply(z, activation)[0], outputs, groups)


@with_kernel
def activate_backward_fp4(
    z: Operand,
    dh: Tensor,
    groups: Groups,
    activation: str,
    h_outputs: Outputs,
    dz_outputs: Outputs,
    seed: Tensor | None,
) -> tuple[Encoded, Encoded, Tensor]:
    """The forward's h again, dz rounded stochastically if there is a seed, and dw.

    Neither h nor dz includes w, which is a row factor and so can wait beside the outer scale.
    """
    h, dz, d_weights = gradients(z, dh, activation)
    return encode(h, h_outputs, groups), encode(dz, dz_outputs, groups, seed=seed), d_weights
