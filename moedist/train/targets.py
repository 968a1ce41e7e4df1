"""Making the model, gate or optimizer that a `_target_` names."""

import inspect
from functools import partial
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf.errors import OmegaConfBaseException

from moedist.train.settings.fields import Target

T = TypeVar("T")


def find_target(group: str, name: str, args: dict[str, Any] | None = None) -> partial[Any]:
    """Import what `name` stands for, and give it `args`."""
    try:  # as a partial, or Hydra would turn the dataclasses and dicts that the trainer adds into its own configs
        return instantiate({**(args or {}), "_target_": name}, _partial_=True, _convert_="all")
    except (InstantiationException, OmegaConfBaseException) as error:
        raise ValueError(
            f"{group}._target_={name} cannot be made: {error.__cause__ or error}\nIts module must be installed, in the "
            "current directory or on PYTHONPATH"
        ) from None


def make_target(group: str, target: Target, kind: type[T], *given: Any, **keywords: Any) -> T:
    """Call the target with what the trainer gives it, and then its own `args`. The result must be a `kind`.

    An exception inside the user's code is left as it is, since its traceback is what they need.
    """
    key, call = f"{group}._target_={target._target_}", find_target(group, str(target._target_), target.args)
    try:
        made = call(*given, **keywords)
    except TypeError as error:
        if takes(call.func, given, call.keywords | keywords):
            raise
        first = ", ".join([*(type(each).__name__ for each in given), *keywords])
        raise ValueError(f"{key} must take ({first}) and the keys of {group}.args: {error}") from None
    if not isinstance(made, kind):
        raise ValueError(f"{key} gave a {type(made).__name__}; it must give a {kind.__module__}.{kind.__name__}")
    return made


def takes(function: Any, given: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*given, **keywords)
    except (TypeError, ValueError):
        return False
    return True
