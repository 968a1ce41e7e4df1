"""`from_pretrained`: a converted model from a checkpoint, of whose experts each rank reads only its own."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moedist.config import ExchangeConfig
from moedist.experts.state import state_of
from moedist.hf import compat
from moedist.hf.conversion import convert, experts_modules
from moedist.hf.export_formats import FOUR_OVER_SIX_KEY
from moedist.hf.names import Linears, find_experts, is_part_of, linears_to_write, original_names
from moedist.hf.reader import Checkpoint
from moedist.hf.registry import stored_names
from moedist.model.switch import set_recipe
from moedist.parallel import shard_experts
from moedist.recipe import Recipe
from moedist.runtime.checks import FLOAT_DTYPES, check_choice
from moedist.runtime.shards import held_by_rank

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
REFUSED = ("device_map", "distributed_config", "tp_plan", "quantization_config", "subfolder", "variant", "config")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    recipe: Recipe | str = "nvfp4",
    *,
    mesh: DeviceMesh | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    bf16_layers: Collection[int | str] | None = None,
    exchange: ExchangeConfig | None = None,
    **options: Any,
) -> Any:
    """Load a model, convert it, and with a `mesh` shard its experts. 4-bit weights are decoded into `dtype`.

    device: by default the mesh's, or the CPU.
    dtype: a dtype or its name. By default, or with "auto", the checkpoint's.
    model_class: by default the one that the config names.
    bf16_layers: by default those that a 4-bit checkpoint holds unquantized.
    options: those of the hub, `attn_implementation`, and fields of the config to replace.
    """
    if refused := [name for name in REFUSED if name in options]:
        raise ValueError(f"{refused[0]} is not supported; use `mesh` and `device`, or transformers and then convert")
    folder = _folder(name_or_path, {name: options.pop(name) for name in HUB_OPTIONS if name in options})
    checkpoint = Checkpoint(folder)
    config, unused = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
    if unknown := sorted(unused.keys() - compat.OWN_CONFIG_ARGUMENTS):
        raise ValueError(f"{unknown[0]} is no option of from_pretrained, and no field of a {type(config).__name__}")
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    four_over_six = vars(config).pop(FOUR_OVER_SIX_KEY, [])
    wanted: Any = config.dtype or checkpoint.dtype() if dtype in (None, "auto") else dtype
    wanted = getattr(torch, wanted, wanted) if isinstance(wanted, str) else wanted
    check_choice("dtype", wanted, FLOAT_DTYPES)
    model, sources = _without_experts(checkpoint, _model_class(model_class, config), config, wanted)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    if bf16_layers is None:
        bf16_layers = _left_unquantized(checkpoint, sources)
    convert(model, recipe, bf16_layers=bf16_layers, exchange=exchange)
    if isinstance(recipe, str) and checkpoint.export is not None:
        _keep_four_over_six(model, four_over_six)
    place = torch.device(device or (mesh.device_type if mesh else "cpu"))
    if mesh is not None:
        if place.type != mesh.device_type:
            raise ValueError(f"device={device!r} is not the mesh's; use {mesh.device_type!r} or leave it out")
        shard_experts(model, mesh)
    for module in experts_modules(model).values():
        module.to_empty(device=place, recurse=False)
    _read_experts(model, checkpoint, sources)
    return model.to(place)


def _keep_four_over_six(model: Any, stored: Collection[str]) -> None:
    """Without it these modules would round their decoded weights to other codes. A model's class may add a prefix."""
    for name, module in experts_modules(model).items():
        recipe: Any = state_of(module).config.recipe
        named = any(f".{name}".endswith(f".{each}") or each.endswith(f".{name}") for each in stored)
        if named and recipe.formats.takes_four_over_six:
            set_recipe(module, replace(recipe, four_over_six=True))


def load_into(model: Any, folder: Path) -> None:
    """Replace the weights of a converted model, sharded or not."""
    checkpoint = Checkpoint(folder)
    stored, sources = _without_experts(checkpoint, type(model), model.config, model.dtype)
    dense = {name: value for name, value in stored.state_dict().items() if name not in sources}
    model.load_state_dict(dense, strict=False)
    _read_experts(model, checkpoint, sources)


def _folder(name_or_path: str | os.PathLike[str], hub: dict[str, Any]) -> Path:
    if os.path.isdir(name_or_path):
        return Path(name_or_path)
    if isinstance(name_or_path, os.PathLike) or name_or_path.startswith((".", "/", "~")):
        raise ValueError(f"{os.fspath(name_or_path)} is not a folder")
    from huggingface_hub import snapshot_download

    return Path(str(snapshot_download(name_or_path, allow_patterns=["*.json", "model*.safetensors"], **hub)))


def _model_class(given: Any, config: Any) -> Any:
    """Return the model class: the one given, or else the one that the config names. An auto class is resolved."""
    if given is None:
        given = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    return compat.model_class_for(given, config)


def _without_experts(
    checkpoint: Checkpoint, model_class: Any, config: Any, dtype: torch.dtype
) -> tuple[Any, dict[str, str | Linears]]:
    """Load all but the experts to the CPU. Returns the model, with meta experts, and where those are stored.

    transformers loads all else. In the experts' place it gets one zero, expanded to their shape.
    """
    with torch.device("meta"):
        outline = model_class(config)
    modules = experts_modules(outline)
    sources = _checked_sources(outline, modules, checkpoint)
    places = set(sources.values())
    state = {name: torch.zeros((), dtype=dtype).expand(outline.get_parameter(name).shape) for name in sources}
    for name in (name for name in checkpoint.names if not is_part_of(name, places)):
        checkpoint.check_whole(name)
        state[name] = checkpoint.read(name)
    model, found = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    compat.forget_used_conversions(model)  # the list lacks the experts' renamings
    for name in sorted(found["missing_keys"]):
        raise ValueError(f"{_stored_name(model, name)} is missing from {checkpoint.files.folder}")
    for name, shape, wanted in sorted(found["mismatched_keys"]):
        where = f"{_stored_name(model, name)} in {checkpoint.files.folder}"
        raise ValueError(f"{where} has the shape {tuple(shape)}; it must have {tuple(wanted)}")
    for module in experts_modules(model).values():
        module.to_empty(device="meta", recurse=False)
    return model, sources


def _left_unquantized(checkpoint: Checkpoint, sources: dict[str, str | Linears]) -> list[str]:
    """The expert layers that a checkpoint holds unquantized, if it holds others in 4 bits."""
    downs = {name.removesuffix(".down_proj"): source for name, source in sources.items() if name.endswith(".down_proj")}
    plain = [
        layer
        for layer, source in downs.items()
        if not checkpoint.is_quantized(source if isinstance(source, str) else f"{source.of('down_proj', 0)[0]}.weight")
    ]
    return plain if len(plain) < len(downs) else []


def _stored_name(model: Any, name: str) -> str:
    return next(iter(original_names(model, {name: model.state_dict()[name].to("meta")})))


def _checked_sources(outline: Any, modules: dict[str, Any], checkpoint: Checkpoint) -> dict[str, str | Linears]:
    """Find where each expert parameter is stored, and check it. Every rank checks all experts, so all raise alike."""
    sources = find_experts(outline, modules, checkpoint.names)
    for owner, module in modules.items():
        for parameter in stored_names(module):
            name, shape = f"{owner}.{parameter}", tuple(getattr(module, parameter).shape)
            if name not in sources:
                split = checkpoint.export is not None and len(shape) == 3
                sources[name] = linears_to_write(outline, owner, module) if split else _stored_name(outline, name)
            if isinstance(source := sources[name], str):
                checkpoint.check(source, shape)
                continue
            rows, columns = shape[:0:-1] if module.is_transposed else shape[1:]
            for layers in (source.of(parameter, expert) for expert in range(shape[0])):
                for layer in layers:
                    checkpoint.check(f"{layer}.weight", (rows // len(layers), columns))
    return sources


@torch.no_grad()
def _read_experts(model: nn.Module, checkpoint: Checkpoint, sources: dict[str, str | Linears]) -> None:
    for name, source in sources.items():
        (owner, _, kind), parameter = name.rpartition("."), model.get_parameter(name)
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        experts, *within = held_by_rank(parameter)
        for expert, target in zip(range(experts.start, experts.stop), local, strict=True):
            if isinstance(source, str):
                whole = checkpoint.read(source, slice(expert, expert + 1), local.device)[0]
            else:
                parts = [checkpoint.read(f"{layer}.weight", None, local.device) for layer in source.of(kind, expert)]
                whole = _joined(parts, model.get_submodule(owner))
            target.copy_(whole[tuple(within)])


def _joined(parts: list[Tensor], module: Any) -> Tensor:
    """Join one expert's linear layers into one matrix, as its module stores it."""
    matrix = torch.stack(parts, 0 if module.is_concatenated else 1).flatten(0, 1)
    return matrix.T if module.is_transposed else matrix
