"""`save_adapters`: the experts' adapters, PEFT's, and all else that was trained, in one folder of PEFT's format."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.hf.adapters import files
from moedist.hf.adapters.files import joined
from moedist.hf.adapters.parts import (
    CHANGED,
    MERGED,
    Place,
    base_of,
    peft_adapter,
    peft_tensors,
    places_in,
    plain_tensors,
)
from moedist.hf.checkpoint.staging import CHECKPOINT_FILES, LOCK
from moedist.hf.checkpoint.writer import check_has_values, is_writer, sharing_outcome
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.runtime.disk import publish
from moedist.runtime.wrappers import plain_name

STAGING = ".moedist-adapters-"


def save_adapters(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the model's adapters in PEFT's format, in place of any in `folder`. A failure leaves the old ones.

    The files hold the experts' adapters, PEFT's LoRA on other layers, and any other parameter that requires a gradient.
    Rank 0 writes. If any of those is sharded, all ranks must call, and all wait for the result. A folder that holds a
    model's weights is refused.
    """
    check_savable(model)
    base = base_of(model)
    write_adapter(base, Path(folder), peft_adapter(base), is_writer())


def check_complete(model: nn.Module) -> None:
    """Raise if only one part of an adapter is left, because the other has been merged."""
    if vars(model).get(MERGED):
        raise ValueError(
            "PEFT has merged its adapters into this model's weights, and a file of the experts' adapters would lack "
            "them; call moedist.merge_adapters before you save, or moedist.hf.save_pretrained with merge_adapters=True"
        )
    if any(getattr(place.state.peft, "merged", False) for place in places_in(model)):
        raise ValueError(
            "the experts' adapters have been merged into this model's weights, and a file of PEFT's would lack them; "
            "call model = moedist.hf.merge_and_unload(model), and save that with moedist.hf.save_pretrained"
        )


def check_savable(model: nn.Module) -> None:
    """Raise unless one folder can hold all that the model trains."""
    check_complete(base := base_of(model))
    adapter, configs = peft_adapter(base), getattr(model, "peft_config", None) or {}
    if not adapter and not any(place.state.adapter for place in places_in(base)):
        raise ValueError("model has no adapters to save; call moedist.add_adapters first")
    for name in configs if adapter is None else [adapter]:
        files.check_options((configs or base.peft_config)[name].to_dict(), f"PEFT's adapter {name!r}")
    others = getattr(base, "peft_config", {}).keys() - {adapter}
    for name, parameter in base.named_parameters():
        if parameter.requires_grad and (trained := others.intersection(name.split("."))):
            raise ValueError(
                f"PEFT's adapter {min(trained)!r} is trained too, and a folder holds only {adapter!r}; call the "
                "PeftModel's save_pretrained, which writes a folder for each"
            )


def check_folder(folder: Path) -> None:
    """Raise unless adapters can be saved in `folder`.

    transformers adds a folder's adapters to its weights on loading, and nothing shows whether those hold them already.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"folder={str(folder)!r} is a file; it must be a folder, or not exist yet")
    if any(CHECKPOINT_FILES.fullmatch(path.name) for path in folder.glob("*")):
        raise ValueError(
            f"{folder} holds a model's weights, to which a load would add these adapters, a second time if they are "
            f"merged there; use another folder, such as {folder / 'adapters'}"
        )


def write_adapter(
    model: Any, folder: Path, adapter: str | None, writes: bool, state_dict: Mapping[str, Tensor] | None = None,
    embeddings: bool | str = "auto",
) -> None:  # fmt: skip
    """Write PEFT's adapter of this name, if there is one, with the experts' adapters that go with it.

    state_dict: values to take in place of the model's own, as a trainer has gathered them.
    embeddings: PEFT's `save_embedding_layers`.
    """
    held, places = plain_tensors(model), places_in(model)
    names = peft_tensors(model, adapter, embeddings) if adapter else {}
    copies: dict[str, Tensor] = {}
    if adapter == peft_adapter(model):
        adapted = [place for place in places if place.state.adapter]
        names |= {name: name for place in adapted for name in _own_names(place)}
        names |= _other_names(model, held, adapted, set(names.values()))
    else:
        adapted = [place for place in places if place.copy_for(adapter)]
        copies = {key: each for at in adapted for key, each in zip(_own_names(at), at.copy_for(adapter), strict=True)}
    sources = {key: held[name] for key, name in names.items()} | copies
    if state_dict is not None:
        given = {plain_name(name).removeprefix(files.PREFIX): value for name, value in state_dict.items()}
        if not writes and not any(isinstance(value, DTensor) for value in given.values()):
            return
        sources |= {key: given[name] for key, name in names.items() if name in given}
    check_has_values(sources)
    sharded = any(isinstance(value, DTensor) for value in sources.values())
    tensors = {key: _whole(value, writes) for key, value in sources.items()}
    with sharing_outcome("the adapters", sharded):
        if writes:
            for place in adapted:
                tensors |= _stored(place, *(tensors.pop(name) for name in _own_names(place)))
            _replace(folder, _config(model, adapter, adapted), tensors)


def _own_names(place: Place) -> list[str]:
    return [joined(place.path, name) for name in place.state.adapter_names]


def _other_names(model: Any, held: dict[str, Tensor], adapted: list[Place], saved: set[str]) -> dict[str, str]:
    """Find the other parameters to save, under the names by which PEFT's load finds them inside its wrappers."""
    adapters, changed = set(getattr(model, "peft_config", ())), vars(model).get(CHANGED, ())
    wrapped = {target: joined(target, PEFT_WRAPPED) for place in adapted if place.shared for target in place.targets}
    wrapped |= {place.path: joined(place.path, PEFT_WRAPPED, PEFT_WRAPPED) for place in adapted if not place.shared}
    names, seen = {}, {held[name] for name in saved}
    for name, tensor in held.items():
        wanted = tensor.requires_grad or files.without_wrappers(name) in changed
        if wanted and tensor not in seen and adapters.isdisjoint(name.split(".")):
            path, _, own = name.rpartition(".")
            names[joined(wrapped.get(path, path), own)] = name
            seen.add(tensor)
    return names


def _whole(value: Tensor, keeps: bool) -> Tensor:
    value = value.detach()
    return (value.full_tensor() if isinstance(value, DTensor) else value).to("cpu" if keeps else "meta")


def _stored(place: Place, up_a: Tensor, up_b: Tensor, down_a: Tensor, down_b: Tensor) -> dict[str, Tensor]:
    """Give one layer's adapters PEFT's names and shapes. Shared experts' gate and up layers get the same A."""
    halves = up_b.chunk(len(place.targets) - 1, 1)
    pairs = [files.as_stored(up_a, half, place.state.storage.interleaved) for half in halves]
    pairs.append(files.as_stored(down_a, down_b, False))
    keys = place.keys(place.targets)
    return {key: value for both, pair in zip(keys, pairs, strict=True) for key, value in zip(both, pair, strict=True)}


def _config(model: Any, adapter: str | None, adapted: list[Place]) -> dict[str, Any]:
    own = [(place, place.state.adapter) for place in adapted if place.state.adapter]
    if adapter:
        config = model.peft_config[adapter].to_dict()
    else:
        causal = type(model).__name__.endswith("ForCausalLM")
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM" if causal else None}
        config |= {"r": own[0][1].rank, "lora_alpha": own[0][1].alpha, "bias": "none"}
    config["base_model_name_or_path"] = config.get("base_model_name_or_path") or vars(model).get("name_or_path") or None
    if not config["task_type"]:
        config["auto_mapping"] = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config["inference_mode"] = True
    if not own:
        return config
    for key, shared in (("target_parameters", False), ("target_modules", True)):
        present = config.get(key) or []
        ours = [target for place in adapted if place.shared == shared for target in place.targets]
        config[key] = "|".join([present, *ours]) if isinstance(present, str) else [*sorted(present), *ours]
    config["lora_dropout"] = 0.0  # PEFT refuses any other beside `target_parameters`
    config["init_lora_weights"] = True
    return files.with_ranks(config, {name: (each.rank, each.alpha) for place, each in own for name in place.targets})


def _replace(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Put the new files in place of the old, so that a kill never leaves a config beside another's weights.

    If the config is unchanged, one rename does that. Otherwise the old weights leave first.
    """
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(config, indent=2, default=sorted) + "\n"  # the order of the patterns matters
    with FileLock(folder / LOCK):
        for left in folder.glob(f"{STAGING}*"):
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as temporary:
            staging, old_config = Path(temporary), folder / files.CONFIG_FILE
            copies = {
                files.PREFIX + key: each.clone(memory_format=torch.contiguous_format) for key, each in tensors.items()
            }
            save_file(copies, staging / files.WEIGHTS_FILE, {"format": "pt"})
            (staging / files.CONFIG_FILE).write_text(text, encoding="utf-8")
            same = old_config.is_file() and old_config.read_bytes() == (staging / files.CONFIG_FILE).read_bytes()
            new = [files.WEIGHTS_FILE] if same else [files.CONFIG_FILE, files.WEIGHTS_FILE]
            old = [files.PICKLED_WEIGHTS_FILE, *([] if same else reversed(new))]
            leaving = [(folder / name, staging / f"old-{name}") for name in old if (folder / name).exists()]
            publish(*leaving, *((staging / name, folder / name) for name in new))
