"""`add_adapters` and `disable_adapters`: LoRA on the experts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from moedist.config import ACTIVATIONS
from moedist.experts.adapters import AdapterSettings
from moedist.experts.shared import SharedExperts, all_expert_layers
from moedist.experts.state import NO_EXPERTS, ExpertState
from moedist.model import other_libraries
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.runtime import compat
from moedist.runtime.checks import check_integer, check_model, check_number
from moedist.runtime.shards import draw_like_linear_

Model = TypeVar("Model", bound=nn.Module)
CHOSEN = "_moedist_chosen"  # marks a module that `add_adapters` has frozen, so all that it trains later is on purpose


def add_adapters(model: Model, rank: int, alpha: float | None = None) -> Model:
    """Give each matrix W of the routed and shared experts in `model` the term alpha / rank · B·A, and return `model`.

    `alpha` is `rank` by default. A and B are float32, and B starts at zero. All other parameters of `model` stop
    requiring gradients, unless PEFT has adapted it and so has chosen them. Call it before DDP, FSDP and the optimizer,
    and with sharded experts on all ranks.
    """
    check_integer("rank", rank)
    alpha = rank if alpha is None else alpha
    check_number("alpha", alpha)
    if alpha <= 0:
        raise ValueError(f"alpha={alpha!r} must be above 0")
    attach(model, {layer: AdapterSettings(rank, alpha) for layer in _layers(model, "has no experts to adapt")})
    return model


def attach(model: nn.Module, settings: Mapping[nn.Module, AdapterSettings]) -> None:
    """Add adapters to these of the model's expert layers, each with its own settings."""
    layers = {layer: state for layer, state in all_expert_layers(model).items() if layer in settings}
    other_libraries.follow(model)
    check_adaptable(model, layers)
    # All are made before any layer changes.
    made = {layer: _new_parameters(layer, state, settings[layer].rank) for layer, state in layers.items()}
    in_peft = any(state.peft for state in layers.values())
    if not in_peft and not any(getattr(module, "peft_config", None) for module in model.modules()):
        vars(model.requires_grad_(False))[CHOSEN] = True
    for layer, state in layers.items():
        state.adapter = settings[layer]
        for name, parameter in zip(state.adapter_names, made[layer], strict=True):
            layer.register_parameter(name, parameter)
    other_libraries.follow(model)


@contextlib.contextmanager
def disable_adapters(model: nn.Module) -> Iterator[None]:
    """In this block the experts compute without their adapters, as a reference model does."""
    settings = [state.adapter for state in _layers(model, "has no experts").values() if state.adapter]
    if not settings:
        raise ValueError("model's experts have no adapters to disable; call moedist.add_adapters first")
    with contextlib.ExitStack() as scope:
        for each in settings:
            scope.callback(setattr, each, "enabled", each.enabled)
            each.enabled = False
        yield


def _layers(model: nn.Module, lack: str) -> dict[nn.Module, ExpertState]:
    check_model(model)
    if not (layers := all_expert_layers(model)):
        raise ValueError(f"model {lack}; {NO_EXPERTS}")
    return layers


def check_adaptable(model: nn.Module, layers: dict[nn.Module, ExpertState]) -> None:
    for name, module in model.named_modules():
        where = name or "model"
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(f"{where} is wrapped in DistributedDataParallel already; call add_adapters first")
        if module not in layers:
            continue
        if layers[module].adapter or name.rpartition(".")[2] == PEFT_WRAPPED:
            raise ValueError(f"{where} has adapters already; train those, or merge them first")
        if layers[module].weight_cache is not None or layers[module].gradient_sum is not None:
            raise ValueError(f"{where} is inside reuse_weights or accumulate; add adapters outside that block")
        if compat.is_managed_by_fsdp(module):
            raise ValueError(f"{where} is sharded by FSDP already; call add_adapters before fully_shard")
        if compat.is_offloaded(module):
            raise ValueError(f"{where} is offloaded; load the model without offloading")
        if (peft := layers[module].peft) is not None:
            peft.check_joinable()


def matrix_shapes(layer: nn.Module, state: ExpertState) -> list[tuple[int, int, int]]:
    """Return the numbers of experts, rows and columns of the layer's up and down matrix."""
    config, shared = state.config, isinstance(layer, SharedExperts)
    experts, width = (1, config.shared_intermediate_size) if shared else (config.num_experts, config.intermediate_size)
    return [(experts, ACTIVATIONS[config.activation] * width, config.hidden_size), (experts, config.hidden_size, width)]


def _new_parameters(layer: nn.Module, state: ExpertState, rank: int) -> list[nn.Parameter]:
    """Make A and B for both matrices, sharded as the layer is."""
    like = next(layer.parameters())
    tensors: list[Tensor] = []
    with torch.inference_mode(False):
        for experts, rows, columns in matrix_shapes(layer, state):
            a = torch.empty(experts, rank, columns, dtype=torch.float32, device=like.device)
            draw_like_linear_(a)
            tensors += [a, a.new_zeros(experts, rows, rank)]
        if isinstance(like, DTensor):  # with the first rank's values
            tensors = [distribute_tensor(each, like.device_mesh, like.placements) for each in tensors]
        return [nn.Parameter(each) for each in tensors]
