"""`convert`: a model's experts modules, run by moedist through transformers' experts registry."""

import copy
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moedist.config import ExchangeConfig
from moedist.experts.module import Experts, adopt
from moedist.experts.state import ATTRIBUTE, ExpertState, check_not_frozen, named_expert_layers, state_of
from moedist.hf import compat, patches
from moedist.hf.checkpoint.names import paths_to
from moedist.hf.loading.misread import check_not_misread, forget_spent_quantizer
from moedist.hf.registry import describe, in_registry
from moedist.layer import LIVE_LAYERS
from moedist.recipe import RECIPES, Recipe

IMPLEMENTATION = "moedist"
# What `experts_implementation` may be, and the recipe that each stands for.
RECIPE_BY_NAME = {IMPLEMENTATION: Recipe().name} | {f"{IMPLEMENTATION}:{name}": name for name in RECIPES}
logger = logging.getLogger("moedist.hf")


@dataclass
class ConvertedState(ExpertState):
    """The state of a converted module. Unpickling one imports this module, and so registers the forward.

    weights_dtype: that of the weights in the last forward. Under FSDP's mixed precision it is not the parameters'.
    """

    weights_dtype: torch.dtype | None = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        patches.install(trainer=True)


class Layer(NamedTuple):
    recipe: str
    activation: str


class Conversion(dict[str, Layer]):
    """Each converted module's recipe and activation, by its name. An activation is one of ours, or "unfused"."""

    def __str__(self) -> str:
        names: dict[Layer, list[str]] = {}
        for name, layer in self.items():
            names.setdefault(layer, []).append(name)
        lines = [
            f"  {len(some)} × {layer.recipe}, {layer.activation}: "
            + (", ".join(some) if len(some) < 4 else f"{some[0]} … {some[-1]}")
            for layer, some in names.items()
        ]
        return "\n".join([f"moedist runs {len(self)} expert layers", *lines])


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    state = getattr(module, ATTRIBUTE, None)
    if state is None:
        raise ValueError(
            f"experts_implementation={IMPLEMENTATION!r} converts a model in from_pretrained, from_config and "
            "set_experts_implementation; for one that its constructor has made, call moedist.hf.convert(model)"
        )
    if not torch.compiler.is_compiling() and not state.frozen:
        state.weights_dtype = module.down_proj.dtype
    return Experts.forward(module, hidden_states, top_k_index, top_k_weights)


for _name in RECIPE_BY_NAME:
    ALL_EXPERTS_FUNCTIONS.register(_name, _forward)


def convert(
    model: nn.Module,
    recipe: Recipe | str = "nvfp4",
    *,
    bf16_layers: Collection[int | str] = (),
    exchange: ExchangeConfig | None = None,
) -> Conversion:
    """Run the routed experts of a transformers model with moedist, in place. Parameters and all else stay as they are.

    bf16_layers: layers to leave unquantized, by decoder layer number (−1 is the last) or by module name.
    exchange: how tokens travel after `shard_experts`.
    """
    modules = experts_modules(model)
    check_not_frozen(model, "convert a model before freezing it")
    if adapted := [name for name, layer in named_expert_layers(model).items() if state_of(layer).adapter]:
        raise ValueError(f"{adapted[0]} has adapters; to change its recipe, call moedist.set_recipe")
    unquantized = chosen_layers(model, modules, bf16_layers)
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)
    recipes = {name: "bf16" if name in unquantized else recipe for name in modules}
    return convert_modules(model, modules, recipes, exchange)


def convert_modules(
    model: nn.Module,
    modules: dict[str, Any],
    recipes: Mapping[str, Recipe | str],
    exchange: ExchangeConfig | None = None,
) -> Conversion:
    """Convert these of the model's `experts_modules`, each to its own recipe."""
    _check_not_sharded(modules)
    states = {}
    for name, module in modules.items():  # check all modules before changing any
        try:
            states[name] = describe(module, recipe=recipes[name], exchange=exchange or ExchangeConfig())
        except ValueError as error:
            raise ValueError(f"cannot convert {name}, a {type(module).__name__}: {error}") from None
    check_not_misread(model, modules)
    forget_spent_quantizer(model)
    copies: dict[int, Any] = {}
    for name, module in modules.items():
        # The registry's setting is on a config that other layers, and maybe other models, share.
        module.config = copy.deepcopy(module.config, copies)
        compat.set_experts_implementation(module.config, IMPLEMENTATION)
        adopt(module, ConvertedState(**vars(states[name])))
        LIVE_LAYERS.add(model.get_submodule(name.rpartition(".")[0]))
    patches.follow(model)
    report = Conversion({name: _summary(state_of(module)) for name, module in modules.items()})
    logger.info("%s", report)
    return report


def experts_modules(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; it must be a transformers model, or a part of one")
    kinds = {type(module).__name__ for module in model.modules()}
    if "Llama4TextExperts" in kinds:
        raise ValueError(
            "Llama 4 is not supported: its experts are outside transformers' experts registry, and it applies the "
            "routing weights to their input"
        )
    modules = {name: module for name, module in model.named_modules() if in_registry(module)}
    if not modules:
        raise ValueError(
            f"this {type(model).__name__} has nothing to convert: none of its modules is in transformers' experts "
            "registry. If it is a quantized MoE, load it with moedist.hf.from_pretrained"
        )
    return modules


def _check_not_sharded(modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        if compat.is_distributed(module) or any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise ValueError(
                f"{name} is already expert-parallel or sharded; load the model without a distributed_config or "
                "tp_plan, and convert it before moedist.shard_experts and fully_shard"
            )


def chosen_layers(model: nn.Module, modules: Collection[str], choices: Collection[int | str]) -> set[str]:
    """Pick the names among `modules` that `choices`, which are layer numbers or module names, stand for."""
    if isinstance(choices, str) or not isinstance(choices, Collection):
        raise ValueError(f"bf16_layers={choices!r} must be a list of layer numbers or module names, such as [0, -1]")
    aliases, chosen = {name: _aliases(model, name) for name in modules}, set()
    for choice in choices:
        found = {name for name in modules if not isinstance(choice, bool) and choice in aliases[name]}
        if not found:
            raise ValueError(f"bf16_layers holds {choice!r}, which has no experts; these are in {', '.join(modules)}")
        chosen |= found
    return chosen


def _aliases(model: nn.Module, name: str) -> list[int | str]:
    """List what `bf16_layers` may call a module: its name, its ancestors', and its layer number from either end."""
    names, places = paths_to(name), []
    for around, key in zip(["", *names], name.split("."), strict=False):
        if isinstance(layers := model.get_submodule(around), nn.ModuleList):
            places = [int(key), int(key) - len(layers)]
    return [*names, *places]


def _summary(state: ExpertState) -> Layer:
    return Layer(cast(Recipe, state.config.recipe).name, "unfused" if state.unfused else state.config.activation)
