"""`save_pretrained`: a transformers checkpoint from one rank or many, with the experts as they are or quantized."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from moedist.hf.checkpoint.labels import FOUR_OVER_SIX_KEY, MODELOPT_FILE
from moedist.hf.checkpoint.staging import replacing
from moedist.hf.checkpoint.tensor_files import Files, read_json, weight_map, write_json
from moedist.hf.checkpoint.writer import is_writer, sharing_outcome
from moedist.hf.export.configs import IMPLIED_FIELDS, Contents
from moedist.hf.export.formats import EXPORT_FORMATS
from moedist.hf.export.gathering import Piece, Pieces
from moedist.hf.export.layers import LayerExport
from moedist.hf.export.plain_layout import state_to_save, stored_experts, write_dense
from moedist.hf.export.plan import (
    Calibration,
    Plan,
    converted_layers,
    plan_export,
    quantized_layers,
    way_out,
    with_input_scales,
)
from moedist.hf.loading.unused import unused_tensors
from moedist.model.merge_report import MergeReport
from moedist.recipe import Recipe
from moedist.runtime.wrappers import unwrapped

SHARD_BYTES = 5 * 10**9


def save_pretrained(
    model: nn.Module,
    directory: str | os.PathLike[str],
    format: str | None = None,
    *,
    calibration: Calibration | None = None,
    merge_adapters: bool = False,
    recipe: Recipe | str | None = None,
) -> MergeReport | None:
    """Write the model's config and weights in place of any checkpoint in `directory`. A failure leaves that whole.

    format: None for the weights as they are. For the codes that the experts multiply, "compressed-tensors" (NVFP4,
        MXFP4 or FP8), "modelopt" (NVFP4) or "gpt-oss" (that model's MXFP4).
    calibration: from `calibrate`. With it, NVFP4 experts get input scales and are labelled W4A4, not weight-only.
    merge_adapters: write W + scale · B·A for experts with adapters, and return how much of that update the files hold.
        The model stays as it is. With format=None, frozen experts are decoded to the model's dtype.
    recipe: write all experts in this recipe's number format, in place of their own. "bf16" decodes frozen ones.

    Rank 0 writes. If any parameter is sharded, all ranks must call, and all wait for the result.
    """
    inner = unwrapped(model, nn.DataParallel)
    state = state_to_save(inner)
    plan = plan_export(inner, format, recipe, merge_adapters)
    sharded = any(isinstance(value, DTensor) for value in state.values())
    pieces, report = Pieces(inner, state, converted_layers(inner), is_writer()), MergeReport()
    with sharing_outcome("the checkpoint", sharded, report, pieces):
        if is_writer():
            plan = with_input_scales(plan, calibration)  # on one rank, since the others' may differ
            with replacing(Path(directory)) as folder:
                _write_weights(inner, plan, pieces, folder, report)
                _complete_config(inner, quantized_layers(plan), folder, format)
    report.warn_of_loss(way_out(plan))
    return report or None


def _write_weights(model: Any, plan: Plan, pieces: Iterator[Piece], folder: Path, report: MergeReport) -> None:
    write_dense(model, next(pieces)[1], folder, SHARD_BYTES)
    files, unused = weight_map(folder), unused_tensors(model)
    experts = (
        (plan[name].take(tensors, report) if name in plan else {}) | stored_experts(model, tensors)
        for name, tensors in pieces
    )
    for number, tensors in enumerate(_in_shards(chain(experts, ({name: unused[name]} for name in unused)))):
        save_file(tensors, folder / f"shard-{number}", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"shard-{number}")
    _write_index(folder, files)


def _in_shards(parts: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Join parts until they fill a file. Each result is emptied when the next is asked for, which frees its memory."""
    waiting: dict[str, Tensor] = {}
    size = 0
    for part in parts:
        waiting |= part
        size += sum(value.nbytes for value in part.values())
        part.clear()
        if size >= SHARD_BYTES:
            yield waiting
            waiting.clear()
            size = 0
    if waiting:
        yield waiting


def _write_index(folder: Path, files: dict[str, str]) -> None:
    olds = list(dict.fromkeys(files.values()))
    news = {old: f"model-{number:05}-of-{len(olds):05}.safetensors" for number, old in enumerate(olds, 1)}
    for old, new in news.items():
        (folder / old).rename(folder / new)
    size = sum((folder / new).stat().st_size for new in news.values())
    index = {"metadata": {"total_size": size}, "weight_map": {name: news[old] for name, old in files.items()}}
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index)


def _complete_config(model: Any, plan: dict[str, LayerExport], folder: Path, format: str | None) -> None:
    config = IMPLIED_FIELDS.get(model.config.model_type, {}) | read_json(folder / CONFIG_NAME)
    if format:
        config["quantization_config"], beside = EXPORT_FORMATS[format].configs(_contents(model, plan, folder))
        if beside:
            write_json(folder / MODELOPT_FILE, beside)
        if four_over_six := [name for name in sorted(plan) if plan[name].four_over_six]:
            config[FOUR_OVER_SIX_KEY] = four_over_six
    write_json(folder / CONFIG_NAME, config)


def _contents(model: Any, plan: dict[str, LayerExport], folder: Path) -> Contents:
    files = Files(folder)
    matrices = [*(name for name in files.names() if len(files.shape(name)) > 1), *model.all_tied_weights_keys]
    modules = {name.rpartition(".")[0] or name for name in matrices}
    contents = Contents({}, modules, any(layer.inputs is not None for layer in plan.values()))
    for layer in plan.values():
        contents.experts.setdefault(layer.number_format, []).append(layer.linears)
    return contents
