"""A hook on the step of a sharded model's optimizers. It refuses a wrong step, and splits groups that mix meshes."""

import functools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from moedist.experts.identity import belongs_to_sharded_model
from moedist.parallel.clip import reduce_partial_
from moedist.parallel.divisors import check_divisors
from moedist.parallel.flash_states import is_flash
from moedist.runtime import compat
from moedist.runtime.shards import SAVE_SHARDS, held_by_rank

_replaced = WeakIdKeyDictionary()  # the parameters that `shard_experts` has replaced with shards
_own_states = WeakIdKeyDictionary()  # the optimizer states that `_check_states` has accepted
_stand_ins = WeakIdKeyDictionary()  # the object that each optimizer's step runs on, if `_split` has made one


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def install(replaced: list[Tensor]) -> None:
    _register()
    _replaced.update(dict.fromkeys(replaced))


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_step)


@compat.outside_graph
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    held = set(parameters_of(optimizer))
    if _replaced and any(p.requires_grad and p.grad is None and p in _replaced for p in held):
        raise ValueError("this optimizer holds the experts from before shard_experts; make it after that call")
    if not any(isinstance(parameter, DTensor) for parameter in held) or not belongs_to_sharded_model(held):
        return
    _check_states(optimizer)
    check_divisors(held)
    if is_flash(optimizer):  # it reads each rank's own values, whatever their placement
        reduce_partial_(parameters_of(optimizer))
    torch_s_own = type(optimizer).step.__module__.startswith("torch.optim.")  # others may keep state in their groups
    if torch_s_own:
        # So `_split` sees what other hooks do to the groups, and those after the step find a whole stand-in.
        compat.run_last(optimizer, _split, _empty_stand_in)


def _check_states(optimizer: Optimizer) -> None:
    """Raise if a state is another rank's shard, which `Optimizer.load_state_dict` accepts. Each is checked once."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, DTensor) and value not in _own_states:
                alike = value.shape == parameter.shape and value.placements == getattr(parameter, "placements", None)
                if alike and held_by_rank(value) != held_by_rank(parameter):
                    raise ValueError(f"the optimizer's {name} is another rank's shard; {SAVE_SHARDS}")
                _own_states[value] = None


@compat.outside_graph
def _split(optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], Any] | None:
    """Split the groups by mesh, since a foreach or fused step cannot mix meshes, or DTensors with tensors.

    The step runs on a stand-in with more groups and the same state. An exception then leaves nothing to undo.
    """
    groups = [part for group in optimizer.param_groups for part in _by_mesh(group)]
    if len(groups) == len(optimizer.param_groups):
        return None
    if (stand_in := _stand_ins.get(optimizer)) is None:  # a compiled step is tied to one object
        stand_in = _stand_ins[optimizer] = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), param_groups=groups)
    return (stand_in, *args[1:]), kwargs


@compat.outside_graph
def _empty_stand_in(optimizer: Optimizer, *_: Any) -> None:
    """Empty the stand-in after a step, so that it keeps no state alive that a load replaces."""
    if optimizer in _stand_ins:
        vars(_stand_ins[optimizer]).clear()


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    parts: dict[object, list[Tensor]] = {}
    for parameter in group["params"]:
        parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": parameters} for parameters in parts.values()] if len(parts) > 1 else [group]
