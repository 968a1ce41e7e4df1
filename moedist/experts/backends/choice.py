"""From a recipe and a device to the backend that computes it."""

import functools
from dataclasses import replace
from typing import Any

import torch

from moedist.experts.activation.unfused import Activation
from moedist.experts.backends.base import Backend
from moedist.experts.backends.decoded import Decoded
from moedist.experts.backends.on_tiles import OnTiles
from moedist.experts.backends.requantized import Nvidia, Requantized
from moedist.experts.backends.unquantized import Unquantized
from moedist.gemm.matmul import Matmul, require_fp8
from moedist.quant.formats import NVFP4
from moedist.quant.outputs import Outputs
from moedist.recipe import Recipe


def choose_backend(
    recipe: Recipe, activation: Activation, device: torch.device, dtype: torch.dtype, frozen: bool = False
) -> Backend[Any, Any]:
    """The backend that computes a recipe on this device.

    `dtype` is what an unquantized recipe computes in, and the others give bf16. With `frozen` the weights are NVFP4,
    whatever the recipe says.
    """
    choose = _backend if isinstance(activation, str) else _backend.__wrapped__  # a cache would keep its module alive
    return choose(recipe, activation, device, dtype, frozen)


def check_frozen_recipe(recipe: Recipe) -> None:
    if recipe.formats.shared_fp4 not in (None, NVFP4) and (recipe.matmul == "fp4" or recipe.requantize):
        raise ValueError(
            f"frozen weights are NVFP4, which FP4 tensor cores cannot multiply with recipe={recipe.name!r}'s tokens; "
            "leave out matmul='fp4' and requantize"
        )


@functools.cache
def _backend(
    recipe: Recipe, activation: Activation, device: torch.device, dtype: torch.dtype, frozen: bool
) -> Backend[Any, Any]:
    formats = recipe.formats
    fp4 = None if frozen and formats.shared_fp4 != NVFP4 else formats.shared_fp4
    common: dict[str, Any] = {"activation": activation, "narrow": recipe.preactivation_bits == 8}
    if common["narrow"]:
        require_fp8(device, "preactivation_bits=8", "16")
    if not recipe.quantized:
        return (OnTiles if frozen else Unquantized)(dtype=dtype, **common)

    matmul = Matmul.on(device, recipe.matmul, fp4, exact=formats.scales_per_expert)
    common["stochastic"] = recipe.gradient_rounding == "stochastic"
    decoded = Decoded(formats=formats, operand=matmul.operand, **common)
    if fp4 is None or not (matmul.native or recipe.requantize or formats.scales_per_expert):
        return decoded

    common |= {"outputs": Outputs("aiter" if torch.version.hip else "blocked", None, fp4), "matmul": matmul}
    if formats.scales_per_expert:
        return Nvidia(block_rows=formats.weight_block_rows, **common)
    backward = None if formats.gradients == fp4 else decoded
    return Requantized(forward=replace(common["outputs"], format=formats.weights), backward_backend=backward, **common)
