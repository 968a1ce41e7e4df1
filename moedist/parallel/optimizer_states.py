"""`OptimizerStates`: the state of a model's optimizers, for `torch.distributed.checkpoint`."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moedist.parallel.flash_states import flash_state_dict, is_flash, load_flash_state_dict
from moedist.parallel.optimizers import parameters_of


class OptimizerStates:
    """With `flashoptim_format`, a FlashOptim optimizer's state is its own `state_dict`, as any other's is."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], flashoptim_format: bool):
        self.model, self.optimizers = model, optimizers
        self._reshaped = [] if flashoptim_format else list(filter(is_flash, optimizers))

    def state_dict(self) -> dict[str, Any]:
        """Return the states. Since a load fills this dict, unstepped parameters get a stand-in and are listed."""
        from torch.distributed.checkpoint import state_dict as states  # slow to import

        unstepped = [number for number, (each, parameter) in enumerate(self._held()) if not each.state.get(parameter)]
        for optimizer in self.optimizers:
            _make_missing_state(optimizer)
        optimizers = [
            (flash_state_dict if each in self._reshaped else states.get_optimizer_state_dict)(self.model, each)
            for each in self.optimizers
        ]
        self._forget(unstepped)
        return {
            "optimizers": {str(number): each for number, each in enumerate(optimizers)},
            "unstepped": json.dumps(unstepped),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint import state_dict as states

        for number, optimizer in enumerate(self.optimizers):
            load = load_flash_state_dict if optimizer in self._reshaped else states.set_optimizer_state_dict
            load(self.model, optimizer, state["optimizers"][str(number)])
        self._forget(json.loads(state["unstepped"]))

    def _held(self) -> list[tuple[Optimizer, Tensor]]:
        return [(each, parameter) for each in self.optimizers for parameter in parameters_of(each)]

    def _forget(self, numbers: Sequence[int]) -> None:
        held = self._held()
        for optimizer, parameter in (held[number] for number in numbers):
            optimizer.state.pop(parameter, None)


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
