"""Hooks on every optimizer's step: they refuse one that would train wrongly, and split groups that mix meshes."""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from moedist.parallel.clip import check_reduced
from moedist.parallel.divisors import check_divisors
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
    check_divisors(held)
    if is_flash(optimizer):  # it reads each rank's own values, whatever their placement
        check_reduced(held)
    torch_s_own = type(optimizer).step.__module__.startswith("torch.optim.")  # others may keep state in their groups
    if torch_s_own:
        compat.add_innermost_step_hooks(optimizer, _split, _restore)  # so that other hooks see the caller's groups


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
