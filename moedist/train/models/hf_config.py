"""The config of a transformers model, with the fields that `model.config` replaces."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from moedist.hf.checkpoint.labels import CONFIG_KEYS as QUANTIZATION
from moedist.train.settings.model import HfModelSettings
from moedist.train.settings.schema import nearest

ATTENTION = "attn_implementation"  # transformers takes it as an argument, and does not store it
LAYERS = "num_hidden_layers"
# The fields of a config.json that say nothing of what the model computes.
INCIDENTAL = ("transformers_version", "_commit_hash", "_name_or_path")


def is_family(settings: HfModelSettings) -> bool:
    """Whether the name is one such as `mixtral`, which without weights stands for that family's default config."""
    return not settings.pretrained and settings.name in transformers.CONFIG_MAPPING


def stored_fields(settings: HfModelSettings) -> dict[str, Any]:
    """Read the model's config.json."""
    name = str(settings.name)
    if is_family(settings):
        return {"model_type": name}
    advice = "give a model's name on the Hugging Face Hub, or a folder with a config.json"
    if os.path.isabs(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError(f"model.name={name} has no config.json; {advice}")
    try:
        found, _ = transformers.PreTrainedConfig.get_config_dict(name)
    except Exception as error:  # the hub's client and the parser have no common error class
        raise ValueError(f"model.name={name} cannot be read; {advice}. transformers said: {error}") from None
    return {key: value for key, value in found.items() if key not in INCIDENTAL}


def read_config(settings: HfModelSettings) -> Any:
    """Build the config as if its file had been edited, so that the fields which depend on others follow them."""
    stored, changes = stored_fields(settings), dict(settings.config or {})
    kind, attention = _config_class(settings, stored), changes.pop(ATTENTION, None)
    edited = _edited(stored, kind.from_dict(copy.deepcopy(stored)), changes, "model.config")
    try:
        config = kind.from_dict(copy.deepcopy(edited), **({ATTENTION: attention} if attention else {}))
    except Exception as error:  # its validators have error classes of their own
        raise ValueError(f"a {kind.__name__} cannot have model.config={changes}: {error}") from None
    _check_taken(config, changes, "model.config")
    _describe_as_trained(config, getattr(torch, settings.dtype))
    return config


def _describe_as_trained(config: Any, dtype: torch.dtype) -> None:
    """Drop what a config and its parts say of how the weights are stored, which a model's constructor would follow."""
    config.dtype = dtype
    for key in QUANTIZATION:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _describe_as_trained(part, dtype)


def _config_class(settings: HfModelSettings, stored: Mapping[str, Any]) -> Any:
    if (family := stored.get("model_type", "")) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[family]
    for named in filter(None, (getattr(transformers, each, None) for each in stored.get("architectures") or [])):
        return named.config_class
    raise ValueError(
        f"model.name={settings.name} has the model_type {family!r}, which transformers {transformers.__version__} "
        "does not know; upgrade it. Code in a checkpoint's folder is never run"
    )


def _edited(stored: Mapping[str, Any], config: Any, changes: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Apply `changes` to the `stored` fields of `config`, or of a config within another."""
    aliases = config.attribute_map
    edited = {aliases.get(key, key): value for key, value in stored.items()}
    for typed, value in changes.items():
        if typed in ("dtype", "torch_dtype", *QUANTIZATION):
            raise ValueError(f"{prefix}.{typed} would be ignored; the trainer has model.dtype, model.frozen and recipe")
        if not hasattr(config, typed):
            raise ValueError(
                f"{prefix}.{typed} is no field of a {type(config).__name__}; {_advice(config, typed, prefix)}"
            )
        key, old = aliases.get(typed, typed), getattr(config, typed)
        if isinstance(old, transformers.PreTrainedConfig) and isinstance(value, dict):
            value = _edited({"model_type": old.model_type, **(stored.get(key) or {})}, old, value, f"{prefix}.{typed}")
        elif isinstance(old, dict) and isinstance(value, dict):
            value = old | value
        elif key == aliases.get(LAYERS, LAYERS) and isinstance(value, int):
            edited |= _shortened(edited, changes, old, value)
        edited[key] = value
    return edited


def _shortened(fields: Mapping[str, Any], changes: Mapping[str, Any], old: int, new: int) -> dict[str, Any]:
    """Cut the lists that have an entry for each layer, such as `layer_types`, to the layers that are left."""
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and len(value) == old}
    return {key: value[:new] for key, value in lists.items() if "layer" in key and key not in changes}


def _advice(config: Any, key: str, prefix: str) -> str:
    parts = {name: part for name in config.sub_configs if (part := getattr(config, name, None)) is not None}
    names = [*config.to_dict(), *(f"{name}.{field}" for name, part in parts.items() for field in part.to_dict())]
    found = nearest(key, [name for name in names if not name.startswith("_")])
    return f"use {' or '.join(f'{prefix}.{name}' for name in found)}" if found else "its config.json lists them"


def _check_taken(config: Any, changes: Mapping[str, Any], prefix: str) -> None:
    """A config may compute a field from others, whatever it was given."""
    for key, value in changes.items():
        found = config.get(key) if isinstance(config, dict) else getattr(config, key)
        if isinstance(value, dict) and found is not None:
            _check_taken(found, value, f"{prefix}.{key}")
        elif value is not None and json.loads(json.dumps(found, default=str)) != value:
            raise ValueError(f"{prefix}.{key}={value} would be ignored, since the config makes it {found}")
