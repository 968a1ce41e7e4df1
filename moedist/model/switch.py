"""`set_recipe`: change the recipe of layers that are already built."""

from dataclasses import replace
from typing import Any, cast

from torch import nn

from moedist.config import MoEConfig
from moedist.experts.backends.choice import check_frozen_recipe
from moedist.experts.shared import all_expert_layers
from moedist.experts.state import NO_EXPERTS
from moedist.recipe import Recipe
from moedist.runtime.checks import check_model


def set_recipe(model: nn.Module, recipe: Recipe | str) -> None:
    """From the next forward on, every expert layer in `model` uses `recipe`. Parameters stay as they are.

    Pass a part of a model to change only that part, as in `set_recipe(model.layers[-2:], "bf16")`. With activation
    checkpointing, call it between steps: a forward that is recomputed with another recipe raises. Frozen layers take it
    as from `freeze(model, recipe)`.
    """
    check_model(model)
    modules: list[Any] = [module for module in model.modules() if isinstance(vars(module).get("config"), MoEConfig)]
    states = list(all_expert_layers(model).values())
    if not states:
        raise ValueError(f"model has no experts whose recipe could be set; {NO_EXPERTS}")
    modules += states
    configs = [replace(module.config, recipe=recipe) for module in modules]  # validate all before changing any
    if any(state.frozen for state in states):
        check_frozen_recipe(cast(Recipe, configs[-1].recipe))
    for module, config in zip(modules, configs, strict=True):
        module.config = config
    for state in states:
        state.keeps_recipe = state.frozen
