"""Choosing the model's class and its config for a checkpoint, as transformers' auto classes and model classes do."""

import copy
from pathlib import Path
from typing import Any

import transformers

from moedist.hf import compat
from moedist.hf.checkpoint.labels import CONFIG_KEYS
from moedist.hf.checkpoint.tensor_files import read_json


def class_and_config(
    folder: Path, given: Any, config: Any, options: dict[str, Any], hint: Any = None
) -> tuple[Any, Any]:
    """Return the class to build and its config, with `options` in place of its fields and no quantization settings.

    given: a model class, an auto class, the name of either, or None for the one that the config names.
    config: a config to use, or None for the folder's.
    hint: a class whose config to read the folder's as, if transformers knows no other. By default it is `given`.
    """
    given, hint = (getattr(transformers, each, each) if isinstance(each, str) else each for each in (given, hint))
    if given is not None and not (compat.is_auto_class(given) or _is_model_class(given)):
        raise ValueError(f"model_class={given!r} must be a model class of transformers, an auto class, or its name")
    if config is not None and not isinstance(config, transformers.PreTrainedConfig):
        raise ValueError(f"config={config!r} must be a transformers config, such as AutoConfig.from_pretrained gives")
    stored = _stored_config(folder, hint or given) if config is None else config
    model_class = given if _is_model_class(given) else _resolved(given, stored)
    kind, text = model_class.config_class, stored.get_text_config()
    if config is None and isinstance(stored, kind):
        config, unused = type(stored).from_pretrained(folder, return_unused_kwargs=True, **options)
    elif config is not None or isinstance(text, kind) or not _is_model_class(given):
        config, unused = _updated(copy.deepcopy(stored if isinstance(stored, kind) else text), options)
    elif "text_config" in stored.sub_configs and not kind.sub_configs:
        raise ValueError(f"model_class={given.__name__} takes no {type(stored).__name__}; pass another, or omit it")
    else:
        config, unused = kind.from_pretrained(folder, return_unused_kwargs=True, **options)
    if unknown := sorted(unused.keys() - compat.OWN_CONFIG_ARGUMENTS):
        raise ValueError(f"{unknown[0]} is no option of from_pretrained, and no field of a {type(config).__name__}")
    if config.model_type not in transformers.CONFIG_MAPPING:
        vars(config).pop("model_type", None)  # leaves the class's own, by which transformers finds the tensors' names
    config.dtype = config.dtype or stored.dtype
    remove_quantization(config)
    return model_class, config


def remove_quantization(config: Any) -> None:
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            remove_quantization(part)


def _updated(config: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Set the options that are fields of `config`, and return it with the other options."""
    fields = {compat.config_attribute(name): value for name, value in options.items()}
    for name in filter(lambda name: hasattr(config, name), list(fields)):
        setattr(config, name, fields.pop(name))
    return config, fields


def _is_model_class(given: Any) -> bool:
    return isinstance(given, type) and issubclass(given, transformers.PreTrainedModel)


def _named_classes(architectures: list[str] | None) -> list[Any]:
    return [each for name in architectures or [] if _is_model_class(each := getattr(transformers, name, None))]


def _stored_config(folder: Path, given: Any) -> Any:
    """Read the folder's config. If transformers does not know its `model_type`, a known class says what it is."""
    settings = read_json(folder / "config.json")
    if settings.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for known in [given] if _is_model_class(given) else _named_classes(settings.get("architectures")):
        return known.config_class.from_pretrained(folder)
    raise ValueError(
        f"transformers {transformers.__version__} knows neither the model_type {settings.get('model_type')!r} nor the "
        f"architectures {settings.get('architectures')} of {folder}; upgrade it, or pass a model_class that fits"
    )


def _resolved(auto: Any, config: Any) -> Any:
    """Find the class that `auto` has for the config. Without `auto`, take the named class or the closest to it."""
    if auto is not None:
        candidates = [auto]
    else:
        for named in _named_classes(config.architectures):
            if isinstance(config, named.config_class) or isinstance(config.get_text_config(), named.config_class):
                return named
        name = (config.architectures or [""])[0]
        tasks = (f"For{name.rpartition('For')[2]}", "ForImageTextToText", "ForCausalLM", "ForMultimodalLM", "")
        candidates = [each for task in tasks if (each := getattr(transformers, f"AutoModel{task}", None))]
    for candidate in candidates:
        if found := compat.model_class_for(candidate, config):
            return found
    raise ValueError(f"{candidates[0].__name__} has no model for a {type(config).__name__}; pass another model_class")
