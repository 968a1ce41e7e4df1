"""Hooks on every optimizer's step: they refuse one that would train wrongly, and split groups that mix meshes."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from moedist.experts.state import expert_parameters
from moedist.layer import LIVE_LAYERS
from moedist.parallel.clip import check_reduced
from moedist.parallel.flash_states import is_flash
from moedist.runtime import compat

_replaced = WeakIdKeyDictionary()  # the parameters that `shard_experts` has replaced with shards
_callers_groups: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def install(replaced: list[Tensor]) -> None:
    _register()
    _replaced.update(dict.fromkeys(replaced))


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    held = set(parameters_of(optimizer))
    if _replaced and any(p.requires_grad and p.grad is None and p in _replaced for p in held):
        raise ValueError("this optimizer holds the experts from before shard_experts; make it after that call")
    if not any(isinstance(parameter, DTensor) for parameter in held):
        return
    _check_fsdp_s_ranks(held)
    if is_flash(optimizer):  # it reads each rank's own values, whatever their placement
        check_reduced(held)
    torch_s_own = type(optimizer).step.__module__.startswith("torch.optim.")  # others may keep state in their groups
    if torch_s_own:
        compat.add_innermost_step_hooks(optimizer, _split, _restore)  # so that other hooks see the caller's groups


def _check_fsdp_s_ranks(held: set[Tensor]) -> None:
    """Raise if FSDP and the experts average over different numbers of ranks, which a forward cannot detect.

    Experts that are sharded over a slice of a mesh need a `fully_shard` of their own.
    """
    for block in LIVE_LAYERS:
        if len(_mesh_sizes(block.parameters())) < 2:  # the usual case, and this runs at every step
            continue
        shards = set(expert_parameters(block))
        trained = _mesh_sizes(shard for shard in shards & held if shard.grad is not None)
        for dense, experts in itertools.product(_mesh_sizes(set(block.parameters()) - shards), trained):
            if dense != experts:
                raise ValueError(
                    f"FSDP averages over {dense} ranks, and the experts over {experts}; give shard_experts a "
                    "(replicas, experts) mesh of all FSDP's ranks, or fully_shard the experts over the replicas"
                )


def _mesh_sizes(parameters: Iterable[Tensor]) -> set[int]:
    return {parameter.device_mesh.size() for parameter in parameters if isinstance(parameter, DTensor)}


def _split(optimizer: Optimizer, *_: Any) -> None:
    """Split the groups by mesh: a foreach or fused step cannot mix meshes, or DTensors with tensors, in one group."""
    _callers_groups[optimizer] = optimizer.param_groups
    optimizer.param_groups = [part for group in optimizer.param_groups for part in _by_mesh(group)]


def _restore(optimizer: Optimizer, *_: Any) -> None:
    optimizer.param_groups = _callers_groups.pop(optimizer, optimizer.param_groups)


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    parts: dict[object, list[Tensor]] = {}
    for parameter in group["params"]:
        parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": parameters} for parameters in parts.values()] if len(parts) > 1 else [group]
