"""`freeze`: experts in four bits, for inference."""

from typing import TypeVar, cast

from torch import nn

from moedist.experts.shared import SharedExperts
from moedist.experts.state import NO_EXPERTS, ExpertState, mlp_of, named_expert_layers, state_of
from moedist.experts.weights import Storage, as_stack
from moedist.frozen.weight import FrozenWeight, check_freezable
from moedist.recipe import Recipe

Model = TypeVar("Model", bound=nn.Module)


def freeze(model: Model) -> Model:
    """Put NVFP4 weights in place of those of all routed and shared experts in `model`, and return it.

    With an NVFP4 recipe, the codes are the ones that training multiplies. Activations are no longer quantized. The
    master weights are gone afterwards, so to go on training, freeze a `copy.deepcopy`. Pass a part of a model to freeze
    only that part. Routers and all other layers stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; it must be an nn.Module, such as an nn.ModuleList")
    layers = named_expert_layers(model)
    layers |= {name: module for name, module in model.named_modules() if isinstance(module, SharedExperts)}
    if not layers:
        raise ValueError(f"model has no experts to freeze; {NO_EXPERTS}")
    layers = {name: layer for name, layer in layers.items() if not _state(layer).frozen}
    for name, layer in layers.items():  # any error comes before any change
        _check(name or "model", layer)
    for layer in layers.values():
        _freeze(layer)
    return model


def _state(layer: nn.Module) -> ExpertState:
    return layer.state if isinstance(layer, SharedExperts) else state_of(layer)


def _check(name: str, layer: nn.Module) -> None:
    if _state(layer).weight_cache is not None:
        raise ValueError(f"{name} is inside reuse_weights; freeze it after that block")
    if "base_layer" in name.split(".") or hasattr(layer, "parametrizations"):
        raise ValueError(f"{name} has an adapter or a parametrization; merge it into the weights first")
    if hasattr(layer, "_hf_hook") and any(parameter.is_meta for parameter in layer.parameters()):
        raise ValueError(f"{name} is offloaded; load the model without offloading")
    for key, parameter in layer.named_parameters(name):
        if parameter.ndim > 1:
            check_freezable(key, parameter)


def _freeze(layer: nn.Module) -> None:
    state = _state(layer)
    mlp = layer.mlp() if isinstance(layer, SharedExperts) else state.storage.view(mlp_of(layer))
    block_rows = cast(Recipe, state.config.recipe).weight_block_rows
    weights = [FrozenWeight.of(as_stack(weight.detach()), block_rows) for weight in (mlp.up, mlp.down)]
    biases = [
        nn.Parameter(bias.detach().clone(), False) for bias in mlp.with_contiguous_biases()[2:] if bias is not None
    ]
    masters = ("gate_proj", "up_proj", "down_proj") if isinstance(layer, SharedExperts) else state.names
    for name in masters:
        delattr(layer, name)
    for name, value in zip(state.names, [*weights, *biases], strict=True):
        setattr(layer, name, value)
    state.frozen, state.storage = True, Storage()
