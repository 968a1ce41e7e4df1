"""`Settings` as dotted keys: their defaults, what a typed value means, and the nearest name to a wrong one."""

import contextlib
import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from moedist.train.settings import Settings

# Fields of the model that are groups of their own.
LIFTED = {"model.recipe": "recipe", "model.balance": "balance"}
TRUE, FALSE, NULL = ("true", "yes", "on"), ("false", "no", "off"), ("null", "none", "~")


class Key(NamedTuple):
    kind: Any
    optional: bool
    default: Any
    verbatim: bool


def _fields(owner: Any, prefix: str, model: Any = None) -> Iterator[tuple[str, Field[Any], Any]]:
    """Yield each field with its dotted key and its type. For a union such as `int | None`, that is the first member."""
    for each in fields(owner):
        kind = get_args(each.type)[0] if isinstance(each.type, UnionType) else each.type
        yield LIFTED.get(prefix + each.name, prefix + each.name), each, model if prefix + each.name == "model" else kind


def _keys(owner: type, prefix: str, model: type) -> Iterator[tuple[str, Key]]:
    for key, each, kind in _fields(owner, prefix, model):
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _keys(kind, f"{key}.", model)
        else:
            default = each.default if each.default_factory is MISSING else each.default_factory()
            yield key, Key(kind, NoneType in get_args(each.type), default, each.metadata.get("verbatim", False))


_MODEL = get_type_hints(Settings)["model"]
# The keys with each dataclass that `Settings.model` may be. The first is the default; the others name their `preset`.
MODELS = {model: dict(_keys(Settings, "", model)) for model in get_args(_MODEL) or [_MODEL]}
OWN = next(iter(MODELS))
KEYS = {key: each for keys in MODELS.values() for key, each in keys.items()}
FREE = {key for key, each in KEYS.items() if get_origin(each.kind) is dict}
GROUPS = {key.rpartition(".")[0] for key in KEYS} - {""}


def spelling(name: str) -> str:
    """Normalize a choice for comparison, so that NVFP4-fp8grad is nvfp4_fp8grad."""
    return name.strip().lower().replace("-", "_")


def nearest(word: str, names: Collection[str]) -> list[str]:
    """List the names that are most like `word`, in whole or in their last part. It is empty if all are far from it."""

    def likeness(name: str) -> tuple[float, float]:
        pairs = (word, name), (word.rpartition(".")[2], name.rpartition(".")[2])
        whole, last = (difflib.SequenceMatcher(None, spelling(a), spelling(b)).ratio() for a, b in pairs)
        return (whole + 2 * last) / 3, whole

    best = max(map(likeness, names))
    return [name for name in names if likeness(name) == best and best[0] >= 0.55]


def is_free(key: str) -> bool:
    """Whether `key` is a field of free arguments, or lies within one."""
    return any(f"{key}.".startswith(f"{each}.") for each in FREE)


def model_of(keys: Collection[str]) -> Any:
    """Return the model's dataclass that these keys ask for: the default, unless one of them is another's alone."""
    foreign = [key for key in KEYS if key not in MODELS[OWN] and any(f"{each}.".startswith(f"{key}.") for each in keys)]
    return next((model for model in MODELS if MODELS[model].keys() & foreign), OWN)


def check_model(keys: Collection[str], model: Any) -> None:
    """Refuse the keys of another kind of model, which would be ignored."""
    for key in KEYS.keys() - MODELS[model].keys():
        if any(f"{each}.".startswith(f"{key}.") for each in keys):
            problem = (
                f"needs model={model_of([key]).preset}" if model is OWN else f"cannot go with model={model.preset}"
            )
            raise ValueError(f"{key} {problem}")


def check_key(key: str) -> None:
    if key in KEYS or is_free(key):
        return
    if key in GROUPS:
        example = next(name for name in KEYS if name.startswith(f"{key}."))
        raise ValueError(f"{key} is a group of settings; set its keys, such as {example}")
    names = nearest(key, [*KEYS, *LIFTED.values()])
    raise ValueError(f"{key} is not a setting; " + (f"use {' or '.join(names)}" if names else "--help lists them"))


def meaning(key: str, value: Any) -> Any:
    """Convert a value such as `1e3`, `NVFP4` or `off` to the key's type. Any other is left for its check to refuse."""
    check_key(key)
    if key not in KEYS:
        return value
    kind, optional, _, verbatim = KEYS[key]
    word = str(value).strip().lower()
    if optional and (word in NULL or (word in FALSE and kind is not bool)):
        return None
    if key in FREE:
        if not isinstance(value, dict):
            raise ValueError(f"{key}={value!r} must be a mapping; set its keys, as in {key}.KEY=VALUE")
        return value
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [] if word in NULL + FALSE else [value]
        return [_scalar(key, get_args(kind)[0], item, verbatim) for item in items]
    return _scalar(key, kind, value, verbatim)


def _scalar(key: str, kind: type, value: Any, verbatim: bool) -> Any:
    word = str(value).strip().lower()
    if kind is str:
        if type(value) not in (str, int):
            raise ValueError(f"{key}={value!r} must be text; put it in quotes")
        return str(value) if verbatim else spelling(word)
    if kind is bool:
        return True if word in (*TRUE, "1") else False if word in (*FALSE, "0") else value
    if word in FALSE:
        return kind(0)
    with contextlib.suppress(ArithmeticError, ValueError):
        number = Decimal(word.replace(".inf", "inf"))
        if kind is float or number == int(number):
            return kind(number)
    return value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if isinstance(value, dict) and value and key not in FREE else {key: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        inner = nested
        for group in groups:
            inner[group] = dict(inner.get(group) or {})
            inner = inner[group]
        inner[name] = value
    return nested


def defaults(model: Any) -> dict[str, Any]:
    return {key: each.default for key, each in MODELS[model].items() if each.default is not MISSING}


def build(given: Mapping[str, Any]) -> Settings:
    """Build `Settings` from dotted keys. A recipe may be given by its name alone."""
    model = model_of(given)
    values = defaults(model)
    for key, value in given.items():
        key = "recipe.name" if key == "recipe" else key
        if value != "???":
            values[key] = meaning(key, value)
    check_model([key for key in values if values[key] != KEYS[key].default], model)
    if missing := [key for key in MODELS[model] if key not in values]:
        raise ValueError(f"{missing[0]} is missing; give it a value")

    def make(owner: Any, prefix: str) -> Any:
        parts = _fields(owner, prefix, model)
        return owner(**{each.name: values[key] if key in KEYS else make(kind, f"{key}.") for key, each, kind in parts})

    return make(Settings, "")


def values_of(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten settings to dotted keys, which undoes `build`."""
    flat: dict[str, Any] = {}
    for key, each, _ in _fields(settings, prefix):
        value = getattr(settings, each.name)
        flat |= {key: value} if key in KEYS else values_of(value, f"{key}.")
    return flat
