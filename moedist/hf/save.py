"""`save_pretrained`: a transformers checkpoint from one rank or many, with the experts as they are or in NVFP4."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from moedist.experts.state import named_expert_layers, state_of
from moedist.hf.conversion import ConvertedState
from moedist.hf.export import export, is_exported
from moedist.hf.export_formats import EXPORT_FORMATS, FOUR_OVER_SIX_KEY, QUANT_CONFIG_FILE
from moedist.hf.names import linears_to_write, original_names
from moedist.hf.staging import replacing
from moedist.hf.tensor_files import Files, read_json, weight_map
from moedist.runtime.checks import check_choice
from moedist.runtime.wrappers import plain_name, unwrapped
from moedist.w4a16.weight import SAVING_ADVICE, FrozenWeight

SHARD_BYTES = 5 * 10**9

# A piece is an expert layer's name and its unsharded tensors, or None and all the model's other tensors.
Piece = tuple[str | None, dict[str, Tensor]]


def save_pretrained(model: nn.Module, directory: str | os.PathLike[str], format: str | None = None) -> None:
    """Write the model's config and weights in place of any checkpoint in `directory`. A failure leaves that whole.

    format: None for the weights as they are, or "compressed-tensors" or "modelopt" for the NVFP4 codes that the
        experts train on.

    Rank 0 writes. If any parameter is sharded, all ranks must call, and all wait for the result.
    """
    check_choice("format", format, (None, *EXPORT_FORMATS))
    inner = unwrapped(model, nn.DataParallel)
    _check_savable(inner)
    layers = {plain_name(name): layer for name, layer in named_expert_layers(inner).items()}
    if not all(isinstance(state_of(layer), ConvertedState) for layer in layers.values()):
        raise ValueError("model holds a moedist.MoE, which transformers could not load; save its state_dict instead")
    exported = {name for name, layer in layers.items() if format and is_exported(name, layer)}
    if format and not exported:
        raise ValueError(f"format={format!r} needs layers with an NVFP4 recipe; call moedist.hf.convert(model) first")
    state = {plain_name(name): value for name, value in inner.state_dict().items()}
    if empty := [name for name, value in state.items() if value.is_meta]:
        raise ValueError(f"{empty[0]} is on the meta device or offloaded, and has no values to save")
    sharded = any(isinstance(value, DTensor) for value in state.values())
    writes = not dist.is_initialized() or dist.get_rank() == 0
    pieces, failure = _Pieces(inner, state, layers, writes), None
    try:
        if writes:
            with replacing(Path(directory)) as folder:
                _write(inner, layers, exported, pieces, folder, format)
    except Exception as error:
        if not sharded:
            raise
        failure = error
    if sharded:
        for _ in pieces:  # join the gathers: all on other ranks, and on the writer those that an error left
            pass
        _raise_on_all_ranks(failure)


def _check_savable(model: nn.Module) -> None:
    if frozen := [name for name, module in model.named_modules() if isinstance(module, FrozenWeight)]:
        raise ValueError(f"the model's {frozen[0]} is frozen; {SAVING_ADVICE}")
    if getattr(model, "peft_config", None) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("model has PEFT adapters; save them with its own save_pretrained, or merge_and_unload first")
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("model holds layers that transformers has quantized; only its own save_pretrained knows them")


class _Pieces:
    """Gathers one layer at a time. Unlike a generator, it can go on after an error in the code that reads it."""

    def __init__(self, model: Any, state: dict[str, Tensor], layers: dict[str, nn.Module], writes: bool):
        names = {name: [f"{name}.{each}" for each in state_of(layer).names] for name, layer in layers.items()}
        ours = {name for some in names.values() for name in some}
        self._left: list[tuple[str | None, list[str]]] = [(None, [name for name in state if name not in ours])]
        self._left += names.items()
        self._state, self._writes = state, writes
        # Gathering would undo a tie, which transformers finds by address.
        parameters = {plain_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}
        first: dict[Tensor, str] = {}
        self._origin = {name: first.setdefault(parameter, name) for name, parameter in parameters.items()}

    def __iter__(self) -> Iterator[Piece]:
        return self

    def __next__(self) -> Piece:
        if not self._left:
            raise StopIteration
        layer, names = self._left.pop(0)
        whole: dict[str, Tensor] = {}
        for name in names:
            value, origin = self._state[name], self._origin.get(name, name)
            if origin in whole:
                value = whole[origin]
            elif isinstance(value, DTensor):
                value = value.full_tensor()
                value = value.to("meta" if not self._writes else "cpu" if layer is None else value.device)
            whole[name] = value
        return layer, whole


def _write(
    model: Any, layers: dict[str, nn.Module], exported: set[str], pieces: Iterator[Piece], folder: Path,
    format: str | None,
) -> None:  # fmt: skip
    model.save_pretrained(folder, state_dict=next(pieces)[1], max_shard_size=SHARD_BYTES)
    files, waiting = weight_map(folder), dict[str, Tensor]()
    fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    for count, (name, tensors) in enumerate(pieces, 1):
        if name in exported and format:
            up, down = (tensors.pop(f"{name}.{each}") for each in state_of(layers[name]).names[:2])
            linears = linears_to_write(model, name, layers[name])
            waiting |= export(layers[name], up, down, linears, EXPORT_FORMATS[format], fsdp)
        on_cpu = original_names(model, {name: value.cpu() for name, value in tensors.items()})
        waiting |= {name: value.clone(memory_format=torch.contiguous_format) for name, value in on_cpu.items()}
        if count == len(layers) or sum(value.nbytes for value in waiting.values()) >= SHARD_BYTES:
            save_file(waiting, folder / f"experts-{count}", {"format": "pt"})
            files |= dict.fromkeys(waiting, f"experts-{count}")
            waiting.clear()
    _write_index(folder, files)
    if format:
        recipes: dict[str, Any] = {name: state_of(layers[name]).config.recipe for name in sorted(exported)}
        _write_quantization(model, folder, format, [name for name, recipe in recipes.items() if recipe.four_over_six])


def _write_index(folder: Path, files: dict[str, str]) -> None:
    olds = list(dict.fromkeys(files.values()))
    news = {old: f"model-{number:05}-of-{len(olds):05}.safetensors" for number, old in enumerate(olds, 1)}
    for old, new in news.items():
        (folder / old).rename(folder / new)
    size = sum((folder / new).stat().st_size for new in news.values())
    index = {"metadata": {"total_size": size}, "weight_map": {name: news[old] for name, old in files.items()}}
    _write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index)


def _write_quantization(model: Any, folder: Path, format: str, four_over_six: list[str]) -> None:
    files, scales = Files(folder), f".{EXPORT_FORMATS[format].scales}"
    quantized = {name.removesuffix(scales) for name in files.names() if name.endswith(scales)}
    matrices = [*(name for name in files.names() if len(files.shape(name)) > 1), *model.all_tied_weights_keys]
    others = {name.rpartition(".")[0] for name in matrices if not name.endswith("_bias")} - quantized
    in_config, beside = EXPORT_FORMATS[format].configs(sorted(quantized), sorted(others))
    added = {"quantization_config": in_config} | ({FOUR_OVER_SIX_KEY: four_over_six} if four_over_six else {})
    _write_json(folder / "config.json", read_json(folder / "config.json") | added)
    if beside:
        _write_json(folder / QUANT_CONFIG_FILE, beside)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _raise_on_all_ranks(failure: Exception | None) -> None:
    message = [None if failure is None else f"{type(failure).__name__}: {failure}"]
    dist.broadcast_object_list(message, 0)
    if failure is not None:
        raise failure
    if message[0] is not None:
        raise RuntimeError(f"rank 0 could not save the checkpoint: {message[0]}")
