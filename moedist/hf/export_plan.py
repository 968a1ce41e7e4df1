"""Which expert layers an export quantizes, and how. All that can refuse one is here, before anything is written."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp import FSDPModule

from moedist.experts.state import named_expert_layers, state_of
from moedist.hf.calibration import InputRange
from moedist.hf.conversion import ConvertedState
from moedist.hf.export import LayerExport
from moedist.hf.export_formats import EXPORT_FORMATS
from moedist.hf.names import Linears, linears_to_write
from moedist.quant.formats import MXFP4, NVFP4, Format
from moedist.recipe import RECIPES, Recipe
from moedist.runtime.checks import check_choice
from moedist.runtime.wrappers import plain_name
from moedist.w4a16.weight import SAVING_ADVICE, FrozenWeight

Calibration = Mapping[str, InputRange]
MXFP4_IN_SGLANG = ("deepseek_v3", "granitemoe")  # the model types whose compressed-tensors MXFP4 it is known to load
SERVING_GPT_OSS = (
    "use format=None, which is unquantized, or call moedist.set_recipe(model, 'mxfp4') or 'mxfp4_w4a8' for all layers "
    "and use format='gpt-oss'"
)


def converted_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {plain_name(name): layer for name, layer in named_expert_layers(model).items()}
    if not all(isinstance(state_of(layer), ConvertedState) for layer in layers.values()):
        raise ValueError("model holds a moedist.MoE, which transformers could not load; save its state_dict instead")
    return layers


def plan_export(model: Any, format: str | None) -> dict[str, LayerExport]:
    """Map the name of each layer that is written quantized to how it is. Without a `format` there are none."""
    check_choice("format", format, (None, *EXPORT_FORMATS))
    layers = converted_layers(model)
    _check_frozen(model, layers, format)
    held = {name: each for name, layer in layers.items() if format and (each := _number_format(layer))}
    if format is None:
        return {}
    kind = EXPORT_FORMATS[format]
    if not held:
        recipes = "an NVFP4 recipe" if NVFP4 in kind.layouts else "an MXFP4 recipe"
        raise ValueError(f"format={format!r} needs layers with {recipes}; call moedist.hf.convert(model, recipe) first")
    for name, number_format in held.items():
        _check_held(name, layers[name], number_format, format)
    _check_served(model, layers, held, format)
    linears = {name: linears_to_write(model, name, layer) for name, layer in layers.items()}
    _check_lists(linears, held)
    fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    return {
        name: LayerExport(
            name, layers[name], number_format, kind.layouts[number_format], kind.stacked, linears[name],
            cast(ConvertedState, state_of(layers[name])).weights_dtype if fsdp else None,
        )
        for name, number_format in held.items()
    }  # fmt: skip


def with_input_scales(plan: dict[str, LayerExport], calibration: Calibration | None) -> dict[str, LayerExport]:
    """Give their ranges to the layers whose layout has input scales."""
    if calibration is None:
        return plan
    if not isinstance(calibration, Mapping):
        raise ValueError(f"calibration is a {type(calibration).__name__}; it must be what moedist.hf.calibrate yields")
    if not (names := [name for name, layer in plan.items() if layer.layout.input]):
        raise ValueError("calibration gives input scales to NVFP4 experts, and this save has none; leave it out")
    return plan | {name: replace(plan[name], inputs=_input_range(calibration, name)) for name in names}


def _number_format(layer: nn.Module) -> Format | None:
    """The format of the codes that a layer multiplies, if it has any."""
    state = state_of(layer)
    recipe = cast(Recipe, state.config.recipe)
    return NVFP4 if state.frozen else recipe.formats.weights.stored if recipe.quantized else None


def _check_frozen(model: nn.Module, layers: dict[str, nn.Module], format: str | None) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, FrozenWeight):
            continue
        if plain_name(name).rpartition(".")[0] not in layers:
            raise ValueError(
                f"{name} is frozen, and an export holds only routed experts in 4 bits; save the state_dict"
            )
        if format is None:
            raise ValueError(f"the model's {name} is frozen; {SAVING_ADVICE}")
        if module.shape[-1] % NVFP4.block:
            raise ValueError(
                f"{name} has rows of {module.shape[-1]} values, and an export needs a multiple of {NVFP4.block}; "
                "save the model's state_dict"
            )


def _check_held(name: str, layer: nn.Module, number_format: Format, format: str) -> None:
    if number_format in (layouts := EXPORT_FORMATS[format].layouts):
        return
    state = state_of(layer)
    formats = " or ".join(repr(each) for each, kind in EXPORT_FORMATS.items() if number_format in kind.layouts)
    if state.frozen:
        raise ValueError(f"{name} is frozen in NVFP4, which format={format!r} cannot hold; use {formats}")
    recipes = ", ".join(repr(each) for each, row in RECIPES.items() if row.weights in layouts)
    raise ValueError(
        f"{name} has the recipe {cast(Recipe, state.config.recipe).name!r}, whose codes format={format!r} cannot hold; "
        f"use {formats} or None, or first call moedist.set_recipe with one of {recipes}"
    )


def _check_served(model: Any, layers: dict[str, nn.Module], held: dict[str, Format], format: str) -> None:
    """Refuse or warn where an engine would skip the experts. They take gpt-oss's only as MXFP4 stacks."""
    model_type = model.config.model_type
    if EXPORT_FORMATS[format].stacked:
        if model_type != "gpt_oss":
            raise ValueError(f"format={format!r} is for gpt-oss, and this is a {model_type}; use 'compressed-tensors'")
        if plain := [name for name in layers if held.get(name) != MXFP4]:
            raise ValueError(f"{plain[0]} is not quantized, and engines would read it as MXFP4; {SERVING_GPT_OSS}")
    elif model_type == "gpt_oss":
        if set(held.values()) != {NVFP4}:
            raise ValueError(f"no engine reads gpt-oss's experts from format={format!r}; {SERVING_GPT_OSS}")
        warnings.warn(
            "only moedist.hf.from_pretrained reads gpt-oss in NVFP4; vLLM and SGLang do not load these experts. "
            f"To serve the model, {SERVING_GPT_OSS}",
            stacklevel=4,
        )
    elif MXFP4 in held.values() and model_type not in MXFP4_IN_SGLANG:
        warnings.warn(
            "serve this export with vLLM. SGLang 1.0 reads compressed-tensors' MXFP4 experts for DeepSeek-V3 and "
            "Granite, and may start without another model's; for SGLang, export with an NVFP4 recipe or 'fp8'",
            stacklevel=4,
        )


def _check_lists(linears: dict[str, Linears], held: dict[str, Format]) -> None:
    """A config gives one format to a list of experts, and ERNIE-VL's checkpoints put two modules' into one."""
    first: dict[str, str] = {}
    for name, each in linears.items():
        if held.get(name) != held.get(other := first.setdefault(each.prefix, name)):
            raise ValueError(f"{other} and {name} are stored together, as {each.prefix}; give them the same recipe")


def _input_range(calibration: Calibration, name: str) -> InputRange:
    if name not in calibration:
        raise ValueError(
            f"calibration has no range for {name}; run this model inside `with moedist.hf.calibrate(model) as "
            "calibration`, on data that reaches that layer, and save after the block"
        )
    found = calibration[name]
    pair = isinstance(found, (tuple, list)) and len(found) == 2
    if not pair or not all(isinstance(each, (int, float)) and 0 <= each < math.inf for each in found):
        raise ValueError(f"calibration[{name!r}] is {found}; it must be two finite magnitudes, so calibrate again")
    return InputRange(*found)
