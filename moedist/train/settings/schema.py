"""`Settings` as Hydra's keys, and what a typed value means.

OmegaConf's typed nodes refuse `steps=1e4` and `checkpoint.keep=off` as they merge. So Hydra composes untyped values,
and each is read by its field's type afterwards.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import MISSING, Field, asdict, fields, is_dataclass
from decimal import Decimal
from difflib import get_close_matches
from types import NoneType
from typing import Any, get_args, get_origin

from omegaconf import DictConfig, OmegaConf

from moedist.train.settings.model import AnyModelSettings
from moedist.train.settings.run import Settings

LIFTED = {"model.recipe": "recipe", "model.balance": "balance"}  # fields of the model that are groups of their own
TRUE, FALSE, NULL = ("true", "yes", "on"), ("false", "no", "off"), ("null", "none", "~")


def _parts(owner: Any, prefix: str, model: type) -> Iterator[tuple[str, Field[Any], Any]]:
    """Yield each field with its dotted key, and with its dataclass if it is a group."""
    for each in fields(owner):
        kinds = [model] if prefix + each.name == "model" else [each.type, *get_args(each.type)]
        yield LIFTED.get(prefix + each.name, prefix + each.name), each, next(filter(is_dataclass, kinds), None)


def _keys(owner: Any, prefix: str, model: type) -> Iterator[tuple[str, Field[Any]]]:
    for key, each, group in _parts(owner, prefix, model):
        yield from _keys(group, f"{key}.", model) if group else [(key, each)]


# The keys with each dataclass that `Settings.model` may be. The first is the default; the others name their `preset`.
MODELS = {model: dict(_keys(Settings, "", model)) for model in get_args(AnyModelSettings)}
OWN = next(iter(MODELS))
KEYS = {key: each for keys in MODELS.values() for key, each in keys.items()}
GROUPS = {key.rpartition(".")[0] for key in KEYS} - {""}
FREE = {key for key, each in KEYS.items() if dict[str, Any] in get_args(each.type)}  # these hold the user's own keys
VERBATIM = {key for key, each in KEYS.items() if "verbatim" in each.metadata}


def field_of(key: str) -> str:
    """Return the field of free arguments that `key` lies in, or else `key` itself."""
    return next((each for each in FREE if key.startswith(f"{each}.")), key)


def model_of(keys: Iterable[str], preset: str | None = None) -> Any:
    """Return the model's dataclass: that of `preset`, or without one, that which alone has one of these keys."""
    foreign = set() if preset else set(map(field_of, keys)) - MODELS[OWN].keys()
    return next((each for each in [*MODELS][1:] if each.preset == preset or MODELS[each].keys() & foreign), OWN)


def spelling(name: str) -> str:
    """Normalize a choice for comparison, so that NVFP4-fp8grad is nvfp4_fp8grad."""
    return name.strip().lower().replace("-", "_")


def nearest(word: str, names: Collection[str]) -> list[str]:
    """List the name that is most like `word`, or else those whose last part is. It is empty if all are far from it."""
    ends = get_close_matches(spelling(word).rpartition(".")[2], [name.rpartition(".")[2] for name in names], 1)
    by_end = [name for name in names if name.rpartition(".")[2] in ends]
    return get_close_matches(spelling(word), names, 1, 0.8) or by_end


def check_key(key: str, model: Any = None) -> None:
    """Refuse a key that is no setting, or that `model` would ignore."""
    if key in GROUPS:
        example = next(name for name in KEYS if name.startswith(f"{key}."))
        raise ValueError(f"{key} is a group of settings; set its keys, such as {example}")
    if field_of(key) not in KEYS:
        names = nearest(key, [*LIFTED.values(), *KEYS])
        advice, group = f"use {' or '.join(names)}" if names else "--help lists them", key.rpartition(".")[0]
        advice += f". An argument of {group}._target_ goes under {group}.args" * (f"{group}.args" in FREE)
        raise ValueError(f"{key} is not a setting; {advice}")
    if model and field_of(key) not in MODELS[model]:
        problem = f"needs model={model_of([key]).preset}" if model is OWN else f"cannot go with model={model.preset}"
        raise ValueError(f"{key} {problem}")


def meaning(key: str, value: Any, kind: Any = None) -> Any:
    """Convert a value such as `1e3`, `NVFP4` or `off` to the key's type. Any other is left for its check to refuse."""
    word, kind = str(value).strip().lower(), kind or KEYS[key].type
    if NoneType in get_args(kind):
        kind = get_args(kind)[0]
        if word in NULL or (word in FALSE and kind is not bool):
            return None
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [] if word in NULL + FALSE else [value]
        return [meaning(key, item, get_args(kind)[0]) for item in items]
    if key in FREE and not isinstance(value, dict):
        raise ValueError(f"{key}={value!r} must be a mapping; set its keys, as in {key}.KEY=VALUE")
    if kind is str:
        if type(value) not in (str, int):
            raise ValueError(f"{key}={value!r} must be text; put it in quotes")
        return str(value) if key in VERBATIM else spelling(word)
    if kind is bool:
        return word in (*TRUE, "1") if word in (*TRUE, *FALSE, "1", "0") else value
    with contextlib.suppress(ArithmeticError, ValueError):
        number = Decimal("0" if word in FALSE else word.replace(".inf", "inf"))
        if kind is float or number == int(number):
            return kind(number)
    return value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if isinstance(value, dict) and value and key not in FREE else {key: value}
    return flat


def nest(pairs: Iterable[tuple[str, Any]]) -> DictConfig:
    """Merge values by dotted key into one config, in their order."""
    config = OmegaConf.create()
    for key, value in pairs:
        OmegaConf.update(config, key, value)
    return config


def defaults(model: Any) -> dict[str, Any]:
    """Return every key's default, or `???`, which is OmegaConf's mark of a missing value."""
    keys = MODELS[model].items()
    made = {key: each.default_factory() for key, each in keys if each.default_factory is not MISSING}
    return {key: "???" if each.default is MISSING else each.default for key, each in keys} | made


def build(given: Mapping[str, Any]) -> Settings:
    """Build `Settings` from dotted keys. A recipe may be given by its name alone."""
    model, own = model_of(given), defaults(OWN)
    values = defaults(model) | {"recipe.name" if key == "recipe" else key: value for key, value in given.items()}
    for key, value in values.items():
        if value == "???" and key in MODELS[model]:
            raise ValueError(f"{key} is missing; give it a value")
        if value != own.get(key, MISSING):  # a user's own preset for another model lies on top of the default's keys
            check_key(key, model)

    def make(key: str, group: Any) -> Any:
        if not group:
            return meaning(key, values[key])
        return group(**{each.name: make(at, kind) for at, each, kind in _parts(group, key and f"{key}.", model)})

    return make("", Settings)


def tree_of(settings: Settings) -> dict[str, Any]:
    """Return the settings as nested dicts, grouped as Hydra's keys are."""
    tree = asdict(settings)
    return {"model": tree["model"]} | {name: tree["model"].pop(name) for name in LIFTED.values()} | tree


def values_of(settings: Settings) -> dict[str, Any]:
    """Flatten settings to dotted keys, which undoes `build`."""
    return flatten(tree_of(settings))
