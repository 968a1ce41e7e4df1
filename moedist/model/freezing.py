"""`freeze`: experts in four bits, for inference."""

from typing import NoReturn, TypeVar, cast

from torch import nn
from torch.distributed.tensor import DTensor

from moedist.experts.replicas import PLACEMENTS
from moedist.experts.shared import SharedExperts
from moedist.experts.state import NO_EXPERTS, ExpertState, expert_layers, mlp_of, named_expert_layers, state_of
from moedist.experts.weights import Mlp, as_stack
from moedist.model import other_libraries
from moedist.model.switch import set_recipe
from moedist.recipe import Recipe
from moedist.runtime import compat
from moedist.runtime.shards import local_values
from moedist.w4a16.weight import SAVING_ADVICE, FrozenWeight, check_freezable, frozen_copy

Model = TypeVar("Model", bound=nn.Module)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SHARED_NAMES = {f"{projection}.{part}" for projection in PROJECTIONS for part in ("weight", "bias")}


def freeze(model: Model, recipe: Recipe | str | None = None) -> Model:
    """Put NVFP4 weights in place of those of all routed and shared experts in `model`, and return it.

    With an NVFP4 recipe, the codes are the ones that training multiplies. Activations are no longer quantized. The
    master weights are gone afterwards, so to go on training, freeze a `copy.deepcopy`. Pass a part of a model to freeze
    only that part. Routers and all other layers stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; it must be an nn.Module, such as an nn.ModuleList")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("model is wrapped in DistributedDataParallel; freeze a copy.deepcopy of its module")
    layers = named_expert_layers(model)
    layers |= {name: module for name, module in model.named_modules() if isinstance(module, SharedExperts)}
    if not layers:
        raise ValueError(f"model has no experts to freeze; {NO_EXPERTS}")
    layers = {name: layer for name, layer in layers.items() if not _state(layer).frozen}
    for name, layer in layers.items():  # check all layers before changing any
        _check(name or "model", layer)
    for layer in layers.values():
        _freeze(layer)
    if recipe is not None:
        set_recipe(model, recipe)
    for module in model.modules():
        if hasattr(type(module), "base_model_prefix") and expert_layers(module):  # a model of transformers
            vars(module)["save_pretrained"] = _refuse_to_save
    other_libraries.follow(model)
    return model


def _state(layer: nn.Module) -> ExpertState:
    return layer.state if isinstance(layer, SharedExperts) else state_of(layer)


def _check(name: str, layer: nn.Module) -> None:
    state, parameters = _state(layer), dict(layer.named_parameters())
    own = SHARED_NAMES if isinstance(layer, SharedExperts) else set(state.names)
    if state.weight_cache is not None or state.gradient_sum is not None:
        raise ValueError(f"{name} is inside reuse_weights or accumulate; freeze it after that block")
    if "base_layer" in name.split(".") or parameters.keys() - own - set(state.adapter_names):
        raise ValueError(f"{name} has an adapter, a parametrization or pruning; merge that into the weights first")
    if compat.is_offloaded(layer):
        raise ValueError(f"{name} is offloaded; load the model without offloading")
    if compat.is_managed_by_fsdp(layer):  # FSDP's parameters may be unsharded at this moment
        raise ValueError(f"{name} is sharded by FSDP; load a full state dict into a model that is not, and freeze that")
    for key, parameter in parameters.items():
        if key in own and parameter.ndim > 1:
            ours = isinstance(parameter, DTensor) and parameter.placements == PLACEMENTS.get(parameter.device_mesh.ndim)
            check_freezable(f"{name}.{key}", parameter, ours and not isinstance(layer, SharedExperts))


def _freeze(layer: nn.Module) -> None:
    state, shared = _state(layer), isinstance(layer, SharedExperts)
    mlp = layer.mlp() if isinstance(layer, SharedExperts) else mlp_of(layer)
    recipe = cast(Recipe, state.config.recipe)
    options = recipe.weight_block_rows, recipe.four_over_six
    up, down, *_ = state.storage.view(Mlp(local_values(mlp.up), local_values(mlp.down)))
    weights = [FrozenWeight.of(as_stack(weight), *options).as_share_of(mlp.down) for weight in (up, down)]
    biases = [frozen_copy(bias) for bias in mlp[2:] if bias is not None]
    for name in PROJECTIONS if shared else state.names:
        delattr(layer, name)
    for name, value in zip(state.names, [*weights, *biases], strict=True):
        setattr(layer, name, value)
    state.frozen = True


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    """Stand in for transformers' `save_pretrained`, whose files would load with random experts."""
    raise ValueError(f"this model has frozen experts; {SAVING_ADVICE}")
