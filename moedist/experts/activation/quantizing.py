"""The activation and its backward (see plain.py), fused with grouped quantization."""

from typing import Any

import torch
from torch import Tensor

from moedist.experts.activation import functions
from moedist.experts.activation.plain import gradients, hidden_shape
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand, Outputs, Quantized
from moedist.quant.rows import quantize_rows
from moedist.runtime.kernels import with_kernel


def empty_hidden(z: Tensor, groups: Groups, activation: str, outputs: Outputs) -> Quantized:
    return Quantized.empty(hidden_shape(z, activation), z, outputs, groups)


def empty_hidden_gradients(
    z: Operand, dh: Tensor, groups: Groups, activation: str, h_outputs: Outputs, dz_outputs: Outputs, *_: Any
) -> tuple[Quantized, Quantized, Tensor]:
    h, dz = Quantized.empty(dh.shape, dh, h_outputs, groups), Quantized.empty(z.values.shape, dh, dz_outputs, groups)
    return h, dz, dh.new_empty(groups.rows, dtype=torch.float32)


@with_kernel(empty_hidden)
def activate_quantized(z: Tensor, groups: Groups, activation: str, outputs: Outputs) -> Quantized:
    """Apply the activation and quantize h, with an outer (global) scale per row."""
    return quantize_rows(functions.apply(z, activation)[0], outputs, groups)


@with_kernel(empty_hidden_gradients)
def activate_backward_quantized(
    z: Operand,
    dh: Tensor,
    groups: Groups,
    activation: str,
    h_outputs: Outputs,
    dz_outputs: Outputs,
    seed: Tensor | None,
) -> tuple[Quantized, Quantized, Tensor]:
    """Return the forward's quantized h again, dz quantized (stochastically if there is a seed), and dw.

    Neither h nor dz includes the routing weight w: it is a row factor, and so is applied later with the outer scale.
    """
    h, dz, d_weights = gradients(z, dh, activation)
    return quantize_rows(h, h_outputs, groups), quantize_rows(dz, dz_outputs, groups, seed=seed), d_weights
