"""Quantization of a stack of expert weights, each matrix with its own outer (global) scale."""

import torch
from torch import Tensor

from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs, Quantized
from moedist.quant.rows import amax_per_group, quantize_rows
from moedist.runtime.kernels import with_kernel


def empty_stack(x: Tensor, outputs: Outputs) -> Quantized:
    return Quantized.empty(x.shape, x, outputs, None, "group", x.new_empty(x.shape[0], dtype=torch.float32))


@with_kernel(empty_stack)
def quantize_stack(x: Tensor, outputs: Outputs) -> Quantized:
    """Quantize contiguous x [G, N, K], rounding to nearest. `outputs` must ask for plain scales or none."""
    return quantize_rows(x, outputs, None, Outer.of(amax_per_group(x, None), outputs.format))
