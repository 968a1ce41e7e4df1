"""Recognizing experts that transformers has misread from a checkpoint, which is no error there.

It drops scales that it does not know (https://github.com/huggingface/transformers/issues/48371), draws new experts if
it does not know their names, misplaces the scales of partial FP8 blocks, and leaves a square stack transposed.
"""

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from moedist.experts.state import ATTRIBUTE
from moedist.hf import compat
from moedist.hf.checkpoint.labels import label_in
from moedist.hf.checkpoint.parts import CODE_DTYPES
from moedist.hf.checkpoint.reader import Checkpoint
from moedist.hf.checkpoint.tensor_files import Files
from moedist.hf.loading.classes import remove_quantization
from moedist.hf.loading.routes import Routes
from moedist.hf.loading.sources import Source, find_sources
from moedist.runtime.compat import version_of
from moedist.runtime.wrappers import plain_name

ADVICE = "transformers loses the experts of some checkpoints, or misreads them; load it with moedist.hf.from_pretrained"
SAMPLED_ROWS = 4
LOW_BITS = (1 << 17) - 1  # of a float32, those past the first 7 significant ones


@torch.no_grad()
def holds_codes(stack: Tensor) -> bool:
    """Tell whether some rows of a stack of matrices are a quantized weight's codes, without all of their scales.

    Such rows are far larger than trained weights, have both signs, and have at most 7 significant bits: an integer
    has 7, an FP8 code 4, and an FP4 code times its block scale 6. Even bf16 gives half of all true weights an eighth.
    """
    if stack.is_meta or stack.ndim != 3 or not stack.numel():
        return False
    rows = stack[:, :: max(1, stack.shape[1] // SAMPLED_ROWS)].float()
    coarse = (rows.view(torch.int32) & LOW_BITS == 0).all(-1)
    return bool((coarse & (rows.square().mean(-1) > 1) & (rows.amin(-1) < -2) & (rows.amax(-1) > 2)).any())


def check_not_misread(model: nn.Module, modules: dict[str, Any]) -> None:
    for owner, module in modules.items():
        for name, parameter in module.named_parameters():
            if holds_codes(parameter):
                raise ValueError(f"{owner}.{name} holds quantized codes without their scales: {ADVICE}")
    left = {module for module in modules.values() if not _is_read_by_us(module)}
    for whole in model.modules():  # the outermost comes first
        if isinstance(whole, PreTrainedModel) and any(map(compat.was_loaded, whole.parameters())):
            if inside := {plain_name(name): module for name, module in whole.named_modules() if module in left}:
                _check_against_checkpoint(whole, inside)
            left -= set(inside.values())


def _is_read_by_us(module: Any) -> bool:
    return hasattr(module, ATTRIBUTE) or any(each.is_meta for each in module.parameters())


@torch.no_grad()
def _check_against_checkpoint(model: Any, modules: dict[str, Any]) -> None:
    """Compare one expert of each parameter with the model's files. Experts that were changed since the load pass."""
    parameters = {name: each for owner, module in modules.items() for name, each in module.named_parameters(owner)}
    configs = model.config, model.config.get_text_config()
    quantized = any(getattr(each, "quantization_config", None) for each in configs)
    sources: dict[str, Source] = {}
    with contextlib.suppress(OSError, ValueError):  # the files may be gone, or the model may no longer fit them
        folder = Path(str(cached_file(model.name_or_path, CONFIG_NAME, local_files_only=True))).parent
        files = Files(folder)
        quantized = any(files.dtype(name) in CODE_DTYPES for name in files.names())
        if quantized or any(each.shape[-1] == each.shape[-2] for each in parameters.values()):
            routes = Routes(model)
            sources = find_sources(model, modules, Checkpoint(files, label_in(folder), routes.target_of), routes)
    for name, parameter in parameters.items():
        last, source = len(parameter) - 1, sources.get(name)
        stored = None if source is None else next(source.read(range(last, last + 1)))[name]
        if fault := _fault(parameter, stored, quantized):
            raise ValueError(f"{name} {fault}: {ADVICE}. If you changed it on purpose, do that after convert")


def _fault(parameter: Tensor, stored: Tensor | None, quantized: bool) -> str | None:
    """Say what is wrong with a parameter, if anything. `stored` are the last expert's values, if they can be read."""
    # transformers draws in place, while a parameter that the user has put in its place is usually new.
    drawn = quantized and not compat.was_loaded(parameter) and version_of(parameter) > 0
    if stored is not None:
        held, stored = parameter[-1].cpu().float(), stored.to(parameter.dtype).float()
        if torch.allclose(held, stored, rtol=1 / 8, atol=stored.abs().mean().item() / 64):  # wider than any rounding
            return None
        if compat.was_loaded(parameter) and torch.equal(held.sign(), stored.sign()):  # which training would change
            return "holds the checkpoint's codes with the wrong scales"
        if compat.was_loaded(parameter) and torch.equal(held.t().sign(), stored.sign()):
            return "holds the checkpoint's matrices transposed"
        drawn = drawn and bool((held - stored).norm() > stored.norm() / 2)
    return "was drawn at random, and not read from the checkpoint" if drawn else None


def forget_spent_quantizer(model: nn.Module) -> None:
    """Take the marks of quantization off a model whose weights transformers has all decoded, so that it can be saved.

    That is the case if only the experts were quantized.
    """
    for whole in model.modules():
        if (quantizer := vars(whole).get("hf_quantizer")) is not None and _is_decoded(whole):
            quantizer.remove_quantization_config(whole)
            remove_quantization(whole.config)
        operations = [each for used in compat.used_conversions(whole) for each in getattr(used, "operations", ())]
        if "hf_quantizer" not in vars(whole) and any(hasattr(each, "hf_quantizer") for each in operations):
            compat.forget_used_conversions(whole)  # or a save in transformers 5.17 would try to quantize again


def _is_decoded(model: Any) -> bool:
    with torch.device("meta"):
        plain = type(model)(copy.deepcopy(model.config)).state_dict()
    state = model.state_dict()
    return state.keys() == plain.keys() and all(_is_unquantized(state[name], plain[name]) for name in plain)


def _is_unquantized(value: Tensor, plain: Tensor) -> bool:
    wide = value.is_floating_point() and value.itemsize > 1
    return type(value) is Tensor and value.shape == plain.shape and (wide or value.dtype == plain.dtype)
