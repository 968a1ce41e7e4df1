"""A layer's expert weights as the NVFP4 codes that its forward multiplies."""

from typing import Any, cast

import torch
from torch import Tensor

from moedist.experts.state import state_of
from moedist.experts.weights import Mlp, as_stack
from moedist.hf.conversion import ConvertedState
from moedist.hf.export_formats import ExportFormat
from moedist.hf.names import Linears
from moedist.quant.formats import NVFP4
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs
from moedist.quant.rows import amax_per_group, quantize_rows
from moedist.recipe import Recipe


def is_exported(name: str, module: Any) -> bool:
    """Whether a layer trains on NVFP4 codes. Raises if it trains on others."""
    recipe = cast(Recipe, state_of(module).config.recipe)
    if recipe.quantized and recipe.formats.weights.stored != NVFP4:
        raise ValueError(
            f"{name} has the recipe {recipe.name!r}, whose codes an NVFP4 checkpoint cannot hold; "
            "save with format=None, or call moedist.set_recipe(model, 'nvfp4') or 'nvfp4_w4a8' first"
        )
    return recipe.quantized


@torch.no_grad()
def export(
    module: Any, up: Tensor, down: Tensor, linears: Linears, format: ExportFormat, fsdp: bool
) -> dict[str, Tensor]:
    """Quantize a module's whole `up` and `down` parameters to each expert's linear layers, as tensors on the CPU."""
    state = cast(ConvertedState, state_of(module))
    recipe = cast(Recipe, state.config.recipe)
    codes, block_rows = recipe.formats.weights, recipe.weight_block_rows
    dtype = state.weights_dtype if fsdp else None
    by_turns = not module.is_concatenated and not state.storage.interleaved  # gate and up rows still alternate
    tensors = {}
    for parameter, stack in zip(state.names, state.storage.view(Mlp(up, down))[:2], strict=False):
        assert stack is not None
        for expert, matrix in enumerate(stack.split(1)):
            layers, values = linears.of(parameter, expert), as_stack(matrix).to(dtype).contiguous()
            outer = Outer.of(amax_per_group(values, None), codes)
            assert outer.encode is not None and outer.decode is not None
            if outer.decode.isnan().item():
                raise ValueError(f"{layers[0]} holds NaN or infinity, which NVFP4 cannot; save with format=None")
            packed = quantize_rows(values, Outputs("plain", None, codes), None, outer, None, block_rows).packed
            parts = {format.codes: packed.codes[0], format.scales: packed.scales[0].view(torch.float8_e4m3fn)}
            for number, layer in enumerate(layers):
                for kind, whole in parts.items():
                    part = whole[number :: len(layers)] if by_turns else whole.chunk(len(layers))[number]
                    tensors[f"{layer}.{kind}"] = _own_copy(part)
                tensors[f"{layer}.{format.outer}"] = _own_copy(outer.encode if format.divides else outer.decode[0])
    return tensors


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
