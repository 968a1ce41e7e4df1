"""Deciding which expert layers a save merges or quantizes, and refusing what it cannot do before it writes a file."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp import FSDPModule

from moedist.config import ExchangeConfig
from moedist.experts.state import named_expert_layers, state_of
from moedist.hf.checkpoint.names import Linears, linears_to_write
from moedist.hf.conversion import ConvertedState
from moedist.hf.export.calibration import InputRange
from moedist.hf.export.formats import EXPORT_FORMATS
from moedist.hf.export.layers import LayerExport, PlainExport
from moedist.model.folding import Target, check_mergeable, frozen_format
from moedist.quant.formats import MXFP4, NVFP4, UNQUANTIZED, Format
from moedist.recipe import RECIPES, Recipe
from moedist.runtime.checks import check_choice
from moedist.runtime.wrappers import plain_name
from moedist.w4a16.weight import FrozenWeight

Calibration = Mapping[str, InputRange]
Plan = dict[str, PlainExport]
MXFP4_IN_SGLANG = ("deepseek_v3", "granitemoe")  # the model types whose compressed-tensors MXFP4 it is known to load
SERVING_GPT_OSS = (
    "use format='gpt-oss' with recipe='mxfp4', which rounds all layers to that, or format=None with recipe='bf16', "
    "which is unquantized"
)


def converted_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {plain_name(name): layer for name, layer in named_expert_layers(model).items()}
    if not all(isinstance(state_of(layer), ConvertedState) for layer in layers.values()):
        raise ValueError("model holds a moedist.MoE, which transformers could not load; save its state_dict instead")
    return layers


def plan_export(model: Any, format: str | None, recipe: Recipe | str | None = None, merge: bool = False) -> Plan:
    """Decide how each layer is written, unless that is as it is stored. With sharded experts, all ranks must call."""
    check_choice("format", format, (None, *EXPORT_FORMATS))
    check_choice("merge_adapters", merge, (False, True))
    layers = converted_layers(model)
    _check_adapters(model, layers, merge)
    given = _given_recipe(layers, format, recipe)
    _check_frozen(model, layers, format, decodes=merge or given is not None)
    targets = {name: _target(model, layer, format, given) for name, layer in layers.items()}
    held = {name: each.format.stored for name, each in targets.items() if each.format != UNQUANTIZED}
    plan = {
        name: PlainExport(name, layer, targets[name])
        for name, layer in layers.items()
        if state_of(layer).frozen or state_of(layer).adapter
    }
    if format is None:
        return plan
    kind = EXPORT_FORMATS[format]
    if not held:
        recipes = "an NVFP4 recipe" if NVFP4 in kind.layouts else "an MXFP4 recipe"
        raise ValueError(
            f"format={format!r} needs layers with {recipes}; name one as `recipe`, or call "
            "moedist.hf.convert(model, recipe) first"
        )
    for name, number_format in held.items():
        _check_held(name, layers[name], number_format, format)
    _check_served(model, layers, held, format)
    linears = {name: linears_to_write(model, name, layer) for name, layer in layers.items()}
    _check_lists(linears, held)
    return plan | {
        name: LayerExport(
            name, layers[name], targets[name], given or state_of(layers[name]).recipe, kind.layouts[number_format],
            kind.stacked, linears[name],
        )
        for name, number_format in held.items()
    }  # fmt: skip


def quantized_layers(plan: Plan) -> dict[str, LayerExport]:
    return {name: layer for name, layer in plan.items() if isinstance(layer, LayerExport)}


def with_input_scales(plan: Plan, calibration: Calibration | None) -> Plan:
    """Return the plan with the calibrated input ranges, for the layers whose layout has input scales."""
    if calibration is None:
        return plan
    if not isinstance(calibration, Mapping):
        raise ValueError(f"calibration is a {type(calibration).__name__}; it must be what moedist.hf.calibrate yields")
    if not (layers := {name: layer for name, layer in quantized_layers(plan).items() if layer.layout.input}):
        raise ValueError("calibration gives input scales to NVFP4 experts, and this save has none; leave it out")
    layers = {name: replace(layer, inputs=_input_range(calibration, name)) for name, layer in layers.items()}
    if wider := [layer for layer in layers.values() if not layer.recipe.formats.tokens.is_fp4]:
        warnings.warn(
            f"calibration labels this export W4A4, so engines will round activations to 4 bits, which {wider[0].name} "
            f"does not in its recipe {wider[0].recipe.name!r}; leave it out for a weight-only export, which is closer",
            stacklevel=3,
        )
    return plan | layers


def way_out(plan: Plan) -> str:
    """Advise how to keep an update that this save's rounding has lost."""
    formats = {layer.number_format for layer in quantized_layers(plan).values()}
    if any(each.is_fp4 for each in formats):
        return "To keep it, save with format=None, or with format='compressed-tensors' and recipe='fp8'."
    if formats:
        return "To keep it, save with format=None."
    return "To keep it, call model.float() before the save, or serve the adapters unmerged."


def _target(model: Any, layer: nn.Module, format: str | None, given: Recipe | None) -> Target:
    state = cast(ConvertedState, state_of(layer))
    if format is None:
        return Target(UNQUANTIZED, own=False, dtype=model.dtype)
    recipe = given or state.recipe
    weights, block_rows = recipe.formats.weights, recipe.weight_block_rows
    if not state.frozen:
        own = (weights, block_rows) == (state.recipe.formats.weights, state.recipe.weight_block_rows)
        fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
        return Target(weights, block_rows, own, cast=state.weights_dtype if fsdp else None)
    for held in (frozen_format(layer), NVFP4):  # values of MXFP4 are held as NVFP4, and so are of both
        if held in EXPORT_FORMATS[format].layouts and (given is None or held == weights.stored):
            return Target(held)
    return Target(NVFP4) if given is None else Target(weights, block_rows, own=False)


def _given_recipe(layers: dict[str, nn.Module], format: str | None, recipe: Recipe | str | None) -> Recipe | None:
    if recipe is None:
        return None
    given = recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)
    weights = given.formats.weights.stored
    formats = [each for each, kind in EXPORT_FORMATS.items() if weights in kind.layouts]
    if not (format in formats if given.quantized else format is None):
        choices = " or ".join(map(repr, formats)) or "None"
        raise ValueError(f"format={format!r} cannot hold the weights of recipe={given.name!r}; use format={choices}")
    for layer in layers.values():
        replace(state_of(layer).config, recipe=given, exchange=ExchangeConfig())  # checks the sizes
    return given


def _check_adapters(model: nn.Module, layers: dict[str, nn.Module], merge: bool) -> None:
    if merge:
        check_mergeable(model)
    elif adapted := [name for name, layer in layers.items() if state_of(layer).adapter]:
        raise ValueError(
            f"{adapted[0]} has adapters, which a checkpoint cannot hold; pass merge_adapters=True to write them merged "
            "into the weights, or save them alone with moedist.hf.save_adapters"
        )
    changed = {layer: name for name, layer in layers.items() if state_of(layer).adapter or state_of(layer).frozen}
    for name, module in model.named_modules(remove_duplicate=False):
        if changed.get(module, plain_name(name)) != plain_name(name):
            raise ValueError(f"{name} is the same module as {changed[module]}; give each layer a copy.deepcopy of it")


def _check_frozen(model: nn.Module, layers: dict[str, nn.Module], format: str | None, decodes: bool) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, FrozenWeight):
            continue
        if plain_name(name).rpartition(".")[0] not in layers:
            raise ValueError(
                f"{name} is frozen, and an export holds only routed experts in 4 bits; save the state_dict"
            )
        if format is None and not decodes:
            raise ValueError(
                f"the model's {name} is frozen; give a format to export its codes, or recipe='bf16' to decode them"
            )
        if format and module.shape[-1] % NVFP4.block:
            raise ValueError(
                f"{name} has rows of {module.shape[-1]} values, and an export needs a multiple of {NVFP4.block}; "
                "use format=None with recipe='bf16', or save the model's state_dict"
            )


def _check_held(name: str, layer: nn.Module, number_format: Format, format: str) -> None:
    if number_format in (layouts := EXPORT_FORMATS[format].layouts):
        return
    state = state_of(layer)
    formats = " or ".join(repr(each) for each, kind in EXPORT_FORMATS.items() if number_format in kind.layouts)
    recipes = ", ".join(repr(each) for each, row in RECIPES.items() if row.weights in layouts)
    if state.frozen:
        raise ValueError(
            f"{name} is frozen in NVFP4, which format={format!r} cannot hold; use {formats}, or round it again by "
            f"giving one of {recipes} as `recipe`"
        )
    raise ValueError(
        f"{name} has the recipe {state.recipe.name!r}, whose codes format={format!r} cannot hold; "
        f"use {formats} or None, or give one of {recipes} as `recipe`"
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
    """Raise if two modules with different formats share a list of experts, as they may in ERNIE-VL's checkpoints."""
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
