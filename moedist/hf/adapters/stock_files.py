"""What the save and load methods of transformers and PEFT do differently for a model with our experts.

`hf/patches.py` puts these functions around them. Each takes the model, the original call, and its arguments by name.
"""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor

from moedist.hf import compat
from moedist.hf.adapters import files
from moedist.hf.adapters.loading import read_adapter
from moedist.hf.adapters.parts import (
    CHANGED,
    base_of,
    has_own_adapters,
    has_peft_on_experts,
    note_changed,
    peft_adapter,
    places_in,
    plain_tensors,
    standing_in,
)
from moedist.hf.adapters.saving import check_complete, check_savable, write_adapter
from moedist.hf.checkpoint.download import HUB_OPTIONS
from moedist.model.freezing import CANNOT_SAVE
from moedist.parallel.frameworks import mesh_of

Call = Callable[[], Any]


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def without_copies(model: Any, call: Call, _: dict[str, Any]) -> Any:
    with standing_in(model):
        return call()


def resize(model: Any, call: Call, _: dict[str, Any]) -> Any:
    """Have saves hold the resized embeddings. Their new rows are random, and the adapters fit only those."""
    before = {name: each.shape for name, each in plain_tensors(model).items()}
    result = call()
    note_changed(model, (name for name, each in plain_tensors(model).items() if each.shape != before.get(name)))
    return result


def _needs_our_save(model: nn.Module) -> bool:
    """Tell whether PEFT's save would miss something."""
    return has_own_adapters(model) or (has_peft_on_experts(model) and CHANGED in vars(model))


def _check_not_sharded(model: nn.Module, state: dict[str, Any] | None) -> None:
    """Raise if the state has shards. It does not communicate, since a script may save from its first rank alone."""
    if mesh_of(model) is not None and (state is None or any(isinstance(each, DTensor) for each in state.values())):
        raise ValueError(
            "transformers' save_pretrained cannot save sharded experts; on all ranks, call "
            "moedist.hf.save_pretrained(model, directory)"
        )


def save_model(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """Save only the adapters of a model that has some, as transformers does with PEFT's."""
    state, places = given["state_dict"], places_in(model)
    if not (_needs_our_save(model) or compat.saves_only_adapters(model)):
        _check_not_sharded(model, state)
    names = [name for place in places for name in place.state.adapter_names]
    frozen = tuple(f"{place.path}.down_proj." for place in places if place.state.frozen)
    # Our own `save_pretrained` comes here with a state dict that has nothing of the experts.
    if state and not any(key.endswith(tuple(names)) or key.startswith(frozen) for key in state):
        return call()
    check_complete(model)
    if not _needs_our_save(model):
        if frozen and not compat.saves_only_adapters(model) and "save_pretrained" not in vars(model):
            raise ValueError(CANNOT_SAVE)
        return without_copies(model, call, given)
    if given.get("push_to_hub"):
        raise ValueError("push_to_hub=True cannot go with the experts' adapters; save them, and upload the folder")
    check_savable(model)
    return write_adapter(model, Path(given["save_directory"]), peft_adapter(model), given["is_main_process"], state)


def save_peft_model(model: Any, call: Call, given: dict[str, Any]) -> None:
    base, folder = base_of(model), Path(given["save_directory"])
    check_complete(base)
    if not _needs_our_save(base):
        return without_copies(model, call, given)
    names = list(model.peft_config) if given["selected_adapters"] is None else given["selected_adapters"]
    if unknown := [name for name in names if name not in model.peft_config]:
        raise ValueError(f"selected_adapters holds {unknown[0]!r}; the model has {', '.join(model.peft_config)}")
    if peft_adapter(base) is None:  # prompt tuning, with adapters that were added to the model inside it
        check_savable(model)
    for name in names:
        place = folder if name == "default" else folder / name
        writes, state = given["is_main_process"], given.get("state_dict")
        write_adapter(base, place, name, writes, state, given["save_embedding_layers"])
    if given["is_main_process"]:
        model.create_or_update_model_card(os.fspath(folder))


def load_adapter(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """Load a file that has values for the experts' own adapters, and leave any other file to PEFT."""
    from peft import PeftConfig, load_peft_weights

    base, name = base_of(model), given["adapter_name"]
    places = [place for place in places_in(base) if place.state.adapter]
    hub = {key: given[key] for key in (*HUB_OPTIONS, "subfolder") if given.get(key) is not None}
    if name in model.peft_config and any(name == peft_adapter(base) or place.copy_for(name) for place in places):
        config = PeftConfig.from_pretrained(os.fspath(given["model_id"]), **hub)
        if any(
            files.is_target(each, getattr(config, "target_parameters", None)) for at in places for each in at.targets
        ):
            folder = Path(given["model_id"], hub.get("subfolder", ""))
            if not folder.is_dir():
                raise ValueError(f"{folder} holds adapters for the experts; download it, and pass that folder")
            read_adapter(model, folder, name)
            if not given["is_trainable"]:
                model.eval()
            return LoadResult([], [])
        warnings.warn(
            f"{given['model_id']} has nothing for the experts' adapters, so they stay as they are", stacklevel=3
        )
    result = without_copies(model, call, given)
    if has_peft_on_experts(base):  # the file may be ours, with trained routers that PEFT loads and would not save
        stored = load_peft_weights(os.fspath(given["model_id"]), device="cpu", **hub)
        held = {files.without_wrappers(key) for key in plain_tensors(base)}
        note_changed(base, held & {files.without_wrappers(key.removeprefix(files.PREFIX)) for key in stored})
    return result
