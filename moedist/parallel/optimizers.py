"""Letting torch's foreach and fused optimizers step a group that holds both sharded and plain parameters.

They hand a whole group to one op, which cannot mix meshes, or DTensors with plain tensors. So for the length of a step,
such a group is split by mesh. Schedulers and state dicts see the caller's groups.
"""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_callers_groups: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_split)
    register_optimizer_step_post_hook(_restore)


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    parts: dict[object, list[Any]] = {}
    for parameter in group["params"]:
        parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": parameters} for parameters in parts.values()] if len(parts) > 1 else [group]


def _split(optimizer: Optimizer, *_: Any) -> None:
    if "foreach" not in optimizer.defaults:  # not one of torch's, and it may keep state in its groups
        return
    groups = [part for group in optimizer.param_groups for part in _by_mesh(group)]
    if len(groups) > len(optimizer.param_groups):
        _callers_groups[optimizer], optimizer.param_groups = optimizer.param_groups, groups


def _restore(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _callers_groups:
        optimizer.param_groups = _callers_groups.pop(optimizer)
