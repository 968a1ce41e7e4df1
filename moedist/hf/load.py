"""`from_pretrained`: a converted model from a checkpoint, of whose experts each rank reads only its own."""

import functools
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moedist.comm.agreement import raising_together
from moedist.config import FP4_SIZE_UNIT, ExchangeConfig
from moedist.experts.state import check_not_frozen, state_of
from moedist.hf.checkpoint.download import HUB_OPTIONS, Location
from moedist.hf.checkpoint.labels import FOUR_OVER_SIX_KEY, label_in
from moedist.hf.checkpoint.reader import stored_dtype
from moedist.hf.checkpoint.staging import recovered, unchanged
from moedist.hf.checkpoint.tensor_files import Files, entry_files, read_json
from moedist.hf.conversion import chosen_layers, convert, experts_modules
from moedist.hf.loading.classes import class_and_config
from moedist.hf.loading.filling import origins_of, read_frozen, read_wide
from moedist.hf.loading.plan import Plan, allocate_experts, outline_of
from moedist.hf.loading.unused import keep_unused
from moedist.hf.selection import named_recipe
from moedist.model.freezing import freeze
from moedist.model.switch import set_recipe
from moedist.parallel import shard_experts
from moedist.recipe import Recipe
from moedist.runtime.checks import FLOAT_DTYPES, check_choice

REFUSED = ("device_map", "distributed_config", "tp_plan", "quantization_config", "gguf_file")
IGNORED = ("trust_remote_code", "code_revision")  # a checkpoint's code is never run
FROZEN_RECIPE = "nvfp4_w4a8"


class _Default(str):
    """A default that can be told from the same name given by the caller."""


DEFAULT_RECIPE = _Default("nvfp4")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    recipe: Recipe | str = DEFAULT_RECIPE,
    *,
    mesh: DeviceMesh | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    bf16_layers: Collection[int | str] | None = None,
    exchange: ExchangeConfig | None = None,
    frozen: bool = False,
    allow_rounding: bool = False,
    gradient_divisor: float | None = None,
    **options: Any,
) -> Any:
    """Load a model, convert it, and with a `mesh` shard its experts. Quantized weights are decoded into `dtype`.

    device: by default the mesh's, or the CPU.
    dtype: a dtype or its name. By default, or with "auto", the checkpoint's.
    model_class: a model class, an auto class or the name of either. By default the one that the config names.
    bf16_layers: by default those that a quantized checkpoint holds unquantized.
    frozen: pack all other layers' experts into 4 bits as they are read, as `freeze(model, recipe)` would. NVFP4 and
        MXFP4 keep their values. The recipe is then by default "nvfp4_w4a8", for layers whose sizes allow it.
    allow_rounding: round those 4-bit values that a frozen weight cannot hold, which are otherwise an error.
    gradient_divisor: for `shard_experts`, with a `mesh`.
    options: those of the hub, fields of the config to replace, and transformers' `config`, `subfolder`, `variant`,
        `key_mapping`, `ignore_mismatched_sizes` and `attn_implementation`.
    """
    if refused := [name for name in REFUSED if name in options]:
        raise ValueError(f"{refused[0]} is not supported; use `mesh` and `device`, or transformers and then convert")
    check_choice("frozen", frozen, (False, True))
    check_choice("allow_rounding", allow_rounding, (False, True))
    if allow_rounding and not frozen:
        raise ValueError("allow_rounding=True is for frozen experts; pass frozen=True too, or leave it out")
    if gradient_divisor is not None and mesh is None:
        raise ValueError(f"gradient_divisor={gradient_divisor!r} is for sharded experts; give a mesh, or leave it out")
    place = torch.device(device or (mesh.device_type if mesh else "cpu"))
    if mesh is not None and place.type != mesh.device_type:
        raise ValueError(f"device={device!r} is not the mesh's; use {mesh.device_type!r} or leave it out")
    options = {name: value for name, value in options.items() if name not in IGNORED}
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    with raising_together(mesh):  # one node may lack the files, or a way to the hub
        location, variant = Location(name_or_path, options.pop("subfolder", ""), hub), options.pop("variant", None)
    folder, given, key_mapping = location.folder, options.pop("config", None), options.pop("key_mapping", None)
    resized, dtype = options.pop("ignore_mismatched_sizes", False), dtype or options.pop("torch_dtype", None)

    @functools.cache
    def saved_model() -> Any:
        """Build the model that the checkpoint was saved from, on the meta device."""
        try:
            return outline_of(*class_and_config(folder, None, None, {}, model_class))
        except (ValueError, StrictDataclassError):  # `config` may stand in for one that transformers cannot read
            return outline_of(*class_and_config(folder, None, given, {}, model_class))

    with raising_together(mesh), location.unchanged():
        label = label_in(folder)
        chosen, config = class_and_config(folder, model_class, given, options)
        named, extra = vars(config).pop("transformers_weights", None), list(getattr(config, "extra_files", ()))
        location.fetch(candidates := [named] if named else entry_files(variant), extra)
        vars(config).pop(FOUR_OVER_SIX_KEY, None)
        four_over_six = read_json(folder / "config.json").get(FOUR_OVER_SIX_KEY, [])
        files = Files(folder, candidates, extra)
        plan = Plan(files, label, chosen, config, key_mapping)
        dtype = _dtype(dtype, config, files)
        model = plan.without_experts(dtype, saved_model, resized)
        keep_unused(model, plan.unused, saved_model, key_mapping, dtype)
        model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
        if model.can_generate() and (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    wide = plan.unquantized_layers() if bf16_layers is None else bf16_layers
    recipe = (named_recipe(config) or recipe) if recipe is DEFAULT_RECIPE else recipe
    by_size = frozen and recipe is DEFAULT_RECIPE
    recipe = "bf16" if by_size else "nvfp4" if recipe is DEFAULT_RECIPE else recipe
    convert(model, recipe, bf16_layers=wide, exchange=exchange)
    modules, origins = experts_modules(model), origins_of(model, plan.sources)
    wide = chosen_layers(model, modules, wide)
    packed = [module for name, module in modules.items() if frozen and name not in wide]
    in_recipe = [module for module in packed if not by_size or _has_whole_blocks(module)]
    for module in in_recipe if by_size else []:
        set_recipe(module, FROZEN_RECIPE)
    if isinstance(recipe, str) and any(source.is_quantized(name) for name, source in plan.sources.items()):
        _keep_four_over_six(model, four_over_six)
    if packed:
        freeze(nn.ModuleList(packed))  # they are still on the meta device
    for module in in_recipe:  # each keeps its own, which may have `four_over_six` by now
        set_recipe(module, cast(Recipe, state_of(module).config.recipe))
    if mesh is not None:
        shard_experts(model, mesh, gradient_divisor)
    allocate_experts(model, place)
    with raising_together(mesh):
        read_wide(model, plan.sources, origins)
    if packed:
        read_frozen(model, plan.sources, origins, dtype, mesh, allow_rounding)
    return model.to(place)


def load_into(model: Any, folder: Path) -> None:
    """Replace the weights of a converted model, sharded or not."""
    check_not_frozen(model, "load a checkpoint into a new model, with moedist.hf.from_pretrained(..., frozen=True)")
    with unchanged(recovered(folder)):
        plan = Plan(Files(folder), label_in(folder), type(model), model.config)
    stored = plan.without_experts(model.dtype, lambda: model)
    experts = {f"{owner}.{name}" for owner, module in experts_modules(model).items() for name in state_of(module).names}
    model.load_state_dict({name: value for name, value in stored.state_dict().items() if name not in experts}, False)
    read_wide(model, plan.sources, origins_of(model, plan.sources))


def _dtype(given: Any, config: Any, files: Files) -> torch.dtype:
    wanted: Any = config.dtype or stored_dtype(files) if given in (None, "auto") else given
    wanted = getattr(torch, wanted, wanted) if isinstance(wanted, str) else wanted
    check_choice("dtype", wanted, FLOAT_DTYPES)
    return wanted


def _has_whole_blocks(module: nn.Module) -> bool:
    """Tell whether a layer has the sizes that a quantized recipe needs."""
    config = state_of(module).config
    return config.hidden_size % FP4_SIZE_UNIT == config.intermediate_size % FP4_SIZE_UNIT == 0


def _keep_four_over_six(model: Any, stored: Collection[str]) -> None:
    """Turn four-over-six on in the `stored` modules, which would otherwise round their weights to other codes.

    The names are compared by their ends, since a model's class may add a prefix.
    """
    stored = [each.replace("language_model.", "") for each in stored]
    for name, module in experts_modules(model).items():
        recipe: Any = state_of(module).config.recipe
        name = name.replace("language_model.", "")
        named = any(f".{name}".endswith(f".{each}") or each.endswith(f".{name}") for each in stored)
        if named and recipe.formats.takes_four_over_six:
            set_recipe(module, replace(recipe, four_over_six=True))
