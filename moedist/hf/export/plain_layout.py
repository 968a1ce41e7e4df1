"""A model's unquantized tensors, under the names and in the shapes that its own checkpoints have."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from moedist.hf.checkpoint.names import original_names
from moedist.hf.checkpoint.tensor_files import read_json, write_json
from moedist.hf.checkpoint.writer import check_has_values
from moedist.hf.loading.unused import without_absent_layers
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.runtime.wrappers import plain_name
from moedist.w4a16.weight import FrozenWeight


def state_to_save(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state dict without wrappers' prefixes, or raise if no checkpoint can be made of it.

    Frozen weights are there as their parameters, since their own entries would be copies of them all.
    """
    if getattr(model, "peft_config", None) and any(hasattr(module, PEFT_WRAPPED) for module in model.modules()):
        raise ValueError(
            "model has PEFT adapters; merge those first, with model = moedist.hf.merge_and_unload(model), which "
            "leaves the experts' adapters to merge_adapters=True, or save all adapters alone with "
            "moedist.hf.save_adapters"
        )
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "model holds layers that transformers keeps quantized; load it with moedist.hf.from_pretrained, which "
            "decodes them, or with dequantize=True in transformers' quantization_config"
        )
    state = {plain_name(name): value for name, value in _state_without_copies(model).items()}
    check_has_values(state)
    return state


def _state_without_copies(model: nn.Module) -> dict[str, Tensor]:
    modules = dict(model.named_modules())
    frozen = {name: module for name, module in modules.items() if isinstance(module, FrozenWeight)}
    with contextlib.ExitStack() as undo:
        for name, weight in frozen.items():
            owner, _, key = name.rpartition(".")
            undo.callback(modules[owner].register_module, key, weight)
            modules[owner].register_module(key, None)
        state = model.state_dict()
    return state | {
        key: each.detach() for name, weight in frozen.items() for key, each in weight.named_parameters(name)
    }


def write_dense(model: Any, tensors: dict[str, Tensor], folder: Path, shard_bytes: int) -> None:
    """Write the configs and `tensors`, which are all but the experts, as a checkpoint in the empty `folder`."""
    type(model).save_pretrained(model, folder, state_dict=tensors, max_shard_size=shard_bytes)  # `freeze` hides it
    correct_config(model, folder)


def correct_config(model: Any, folder: Path) -> None:
    """Make the config that transformers has saved name only what is in `folder`.

    DeepSeek's and Kimi's `auto_map` names code that a save does not copy, and `trust_remote_code` then fails.
    """
    config = without_absent_layers(model, read_json(folder / CONFIG_NAME))
    classes = config.pop("auto_map", None) or {}
    if present := {auto: name for auto, name in classes.items() if _has_code(folder, name)}:
        config["auto_map"] = present
    write_json(folder / CONFIG_NAME, config)


def _has_code(folder: Path, name: Any) -> bool:
    """Tell whether a class of an `auto_map` can be found. A tokenizer's is a pair, and "--" names a repository."""
    return not isinstance(name, str) or "--" in name or (folder / f"{name.rpartition('.')[0]}.py").exists()


def stored_experts(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn whole parameters of one expert layer into the tensors of a checkpoint: on the CPU, and sharing no memory.

    Those that are tied to another layer's are left out, as transformers leaves them out.
    """
    parameters = {plain_name(name): each for name, each in model.named_parameters(remove_duplicate=False)}
    ties = {name: origin for name, origin in model.all_tied_weights_keys.items() if name in tensors}
    tied = {name for name, origin in ties.items() if name in parameters and parameters[name] is parameters.get(origin)}
    on_cpu = original_names(model, {name: value.cpu() for name, value in tensors.items() if name not in tied})
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in on_cpu.items()}
