"""`OptimizerStates`: the state of a model's optimizers, for `torch.distributed.checkpoint`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from moedist.parallel.flash_states import flash_state_dict, is_flash, load_flash_state_dict
from moedist.parallel.optimizer_settings import Group, Record, SavedSettings, record_of, released_record
from moedist.parallel.optimizers import parameters_of
from moedist.runtime.wrappers import plain_parameter_names


class OptimizerStates:
    """The states of these modules' optimizers, under the names that the parameters have in their own module.

    With `flashoptim_format`, a FlashOptim optimizer's state is its own `state_dict`, as any other's is.
    """

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer], flashoptim_format: bool):
        several = len(modules) > 1
        self.model, self.optimizers = nn.ModuleList(modules) if several else modules[0], optimizers
        self._reshaped = [] if flashoptim_format else list(filter(is_flash, optimizers))
        # torch takes one module, in which the names start with their stage's number.
        inner = plain_parameter_names(self.model)
        self._names = {parameter: name.partition(".")[2] if several else name for parameter, name in inner.items()}
        self._inner = {self._names[parameter]: name for parameter, name in inner.items()}
        if any(parameter not in inner for each in optimizers for parameter in parameters_of(each)):
            raise ValueError("an optimizer has parameters that model lacks; give all of this rank's stages, as a list")

    def state_dict(self) -> tuple[dict[str, Any], Record]:
        """Return the states by optimizer, and a record of their settings.

        A load fills this dict, so a parameter that has had no step gets a stand-in state, and the record names it.
        """
        from torch.distributed.checkpoint import state_dict as states  # slow to import

        unstepped = [self._names[p] for each in self.optimizers for p in parameters_of(each) if not each.state.get(p)]
        for optimizer in self.optimizers:
            _make_missing_state(optimizer)
        optimizers = [
            (flash_state_dict if each in self._reshaped else states.get_optimizer_state_dict)(self.model, each)
            for each in self.optimizers
        ]
        self._forget(set(unstepped))
        outer = {inner: name for name, inner in self._inner.items()}
        record = record_of((group for each in self.optimizers for group in self._groups(each)), unstepped)
        return {str(number): _renamed(each, outer) for number, each in enumerate(optimizers)}, record

    def load_state_dict(self, stored: dict[str, Any], records: Sequence[Record] | str) -> None:
        """Load the states. `records` are those of all stages, or the string that moedist 0.1.0 stored instead."""
        from torch.distributed.checkpoint import state_dict as states

        own = [stored[str(number)] for number in range(len(self.optimizers))]
        if isinstance(records, str):
            records = [released_record([group for each in own for group in each["param_groups"]], records)]
        saved = SavedSettings(records)
        for number, optimizer in enumerate(self.optimizers):  # all are checked before any is changed
            both = zip(self._groups(optimizer), own[number]["param_groups"], strict=True)
            groups = [
                group | saved.settings_for(loaded | group) if group["params"] else loaded for group, loaded in both
            ]
            own[number] = _renamed(own[number] | {"param_groups": groups}, self._inner)
        for optimizer, state in zip(self.optimizers, own, strict=True):
            load = load_flash_state_dict if optimizer in self._reshaped else states.set_optimizer_state_dict
            load(self.model, optimizer, state)
        self._forget(saved.unstepped)

    def _groups(self, optimizer: Optimizer) -> list[Group]:
        return [group | {"params": [self._names[each] for each in group["params"]]} for group in optimizer.param_groups]

    def _forget(self, names: Collection[str]) -> None:
        for optimizer in self.optimizers:
            for parameter in (each for each in parameters_of(optimizer) if self._names[each] in names):
                optimizer.state.pop(parameter, None)


def _renamed(stored: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    groups = [each | {"params": [names.get(name, name) for name in each["params"]]} for each in stored["param_groups"]]
    states = {names.get(name, name): state for name, state in stored["state"].items()}
    return stored | {"state": states, "param_groups": groups}


def _make_missing_state(optimizer: Optimizer) -> None:
    """Create the missing states by a step with a learning rate of zero, since only an optimizer knows their form."""
    grads = {parameter: parameter.grad for parameter in parameters_of(optimizer)}
    missing = {parameter for parameter in grads if parameter.requires_grad and not optimizer.state.get(parameter)}
    if not missing:
        return
    rates = [group["lr"] for group in optimizer.param_groups]
    try:
        for parameter in grads:
            parameter.grad = torch.zeros_like(parameter) if parameter in missing else None
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0
        optimizer.step()
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
