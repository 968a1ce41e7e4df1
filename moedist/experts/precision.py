"""From a recipe and a device to the flows of the forward and of the backward."""

import functools
from dataclasses import dataclass

import torch

from moedist.experts.flows.base import Flow
from moedist.experts.flows.decoded import Decoded
from moedist.experts.flows.requantized import Nvidia, Requantized
from moedist.experts.flows.unquantized import Unquantized
from moedist.gemm.matmul import Matmul, require_fp8
from moedist.quant.encoded import Outputs
from moedist.recipe import FORMATS, Recipe


@dataclass(frozen=True)
class Precision:
    """With `narrow`, the pre-activation is kept in 8 bits."""

    forward: Flow
    backward: Flow
    narrow: bool


@functools.cache
def choose_precision(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Precision:
    """For activations of this dtype on this device."""
    narrow, stochastic = recipe.preactivation_bits == 8, recipe.gradient_rounding == "stochastic"
    if narrow:
        require_fp8(device, "preactivation_bits=8", "16")
    if not recipe.quantized:
        return Precision(Unquantized(dtype), Unquantized(dtype), narrow)
    format, gradient_format = FORMATS[recipe.name]
    matmul = Matmul.on(device, recipe.matmul, format, exact=recipe.name == "nvfp4_nvidia")
    codes = Outputs("aiter" if torch.version.hip else "blocked", None, format)
    decoded = Decoded(format, gradient_format, matmul.operand, stochastic and gradient_format != "e4m3")
    flow: Flow = decoded
    if recipe.name == "nvfp4_nvidia":
        flow = Nvidia(codes, matmul, stochastic, block_rows=recipe.weight_block_rows)
    elif matmul.native or recipe.requantize:
        flow = Requantized(codes, matmul, stochastic)
    return Precision(flow, decoded if gradient_format == "e4m3" else flow, narrow)
