"""`experts_implementation="moedist"`: converting a model when transformers loads it, builds it, or is given that name.

transformers' registry takes only a forward, and a layer must be known as ours before its first one. So the three
methods that take the name are wrapped. They change nothing for a model that does not name us.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from moedist.experts.backends.choice import check_frozen_recipe
from moedist.experts.state import ATTRIBUTE, state_of
from moedist.hf import compat
from moedist.hf.conversion import IMPLEMENTATION, RECIPE_BY_NAME, convert_modules, experts_modules
from moedist.hf.registry import in_registry
from moedist.model.switch import set_recipe
from moedist.recipe import Recipe

_deferred = ContextVar("moedist_conversion_is_deferred", default=False)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Models that are made in this block stay unconverted, since they are parts of another or lack their weights."""
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)


def named_recipe(config: Any) -> str | None:
    """Name the recipe that a config's `experts_implementation` stands for, if that is one of ours."""
    return RECIPE_BY_NAME.get(compat.experts_implementation(config))


def _models_in(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel)]


def _names(model: nn.Module) -> dict[Any, Any]:
    """Find each experts module's `experts_implementation`. A converted one has it from the model around it."""
    names = {
        module: compat.experts_implementation(owner.config)
        for owner in _models_in(model)  # the innermost comes last
        for module in owner.modules()
        if in_registry(module)
    }
    own = {module: compat.experts_implementation(module.config) for module in names if not hasattr(module, ATTRIBUTE)}
    return names | {module: name for module, name in own.items() if name in RECIPE_BY_NAME}


def _convert_named(model: nn.Module) -> None:
    modules, names = experts_modules(model), _names(model)
    chosen = {
        path: module
        for path, module in modules.items()
        if names[module] in RECIPE_BY_NAME and not hasattr(module, ATTRIBUTE)
    }
    if chosen:
        convert_modules(model, chosen, {path: RECIPE_BY_NAME[names[module]] for path, module in chosen.items()})


def _converting(make: Callable[..., Any], makes_parts: bool) -> Any:
    """Wrap a class method that makes a model. With `makes_parts`, a constructor may call it, as for a vision tower."""

    @functools.wraps(make)
    def method(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with deferring():
            result = make(cls, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
        if _deferred.get() or not any(named_recipe(each.config) for each in _models_in(model)):
            return result
        is_whole = not makes_parts or "experts_implementation" in kwargs or model.can_generate()
        if is_whole or any(map(in_registry, model.modules())):
            _convert_named(model)
        return result

    return classmethod(method)


def _switching(switch: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(switch)
    def method(model: Any, experts_implementation: Any) -> None:
        given, configs = experts_implementation, [each.config for each in _models_in(model)]
        asked = RECIPE_BY_NAME.keys() & (given.values() if isinstance(given, dict) else [given])
        if not asked and not any(map(named_recipe, configs)):
            return switch(model, given)
        before, settings = _names(model), [compat.experts_implementation(config) for config in configs]
        try:
            switch(model, given)
            recipes = _new_recipes(model, before, given)
            if asked:
                _convert_named(model)
        except ValueError:
            for config, name in zip(configs, settings, strict=True):
                compat.restore_experts_implementation(config, name)
            raise
        for module, recipe in recipes.items():
            set_recipe(module, recipe)

    return method


def _new_recipes(model: nn.Module, before: dict[Any, Any], given: Any) -> dict[nn.Module, Recipe]:
    """Work out the recipes that a switch gives to layers that are converted already. Raise if one cannot take it."""
    recipes = {}
    for module, name in _names(model).items():
        was_named, is_new = before[module] in RECIPE_BY_NAME, name != before[module]
        if not hasattr(module, ATTRIBUTE) or not (was_named or name in RECIPE_BY_NAME):
            continue
        if name not in RECIPE_BY_NAME:
            raise ValueError(
                f"experts_implementation={name!r} cannot take over experts that moedist has converted; load the "
                f"model again, or use '{IMPLEMENTATION}:bf16' to run them without quantization"
            )
        # The plain name states no recipe, so it leaves one from `convert` or `set_recipe` as it is.
        if (was_named and is_new) if name == IMPLEMENTATION else (is_new or name == given):
            recipes[module] = Recipe.named(RECIPE_BY_NAME[name])
            replace(state_of(module).config, recipe=recipes[module])
            if state_of(module).frozen:
                check_frozen_recipe(recipes[module])
    return recipes


def install() -> None:
    for name in ("from_pretrained", compat.FROM_CONFIG):
        make = vars(PreTrainedModel)[name].__func__
        setattr(PreTrainedModel, name, _converting(make, makes_parts=name == compat.FROM_CONFIG))
    switch = _switching(PreTrainedModel.set_experts_implementation)
    PreTrainedModel.set_experts_implementation = switch  # type: ignore[method-assign]
