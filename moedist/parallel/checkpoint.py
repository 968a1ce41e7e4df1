"""`TrainingState`: all that a run must save, in a form that does not depend on the number of ranks."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moedist.balance import running_sums, set_running_sums
from moedist.parallel.optimizers import parameters_of
from moedist.parallel.random_state import random_states, set_random_state
from moedist.router.gate import named_gates

VERSION = 1


class TrainingState:
    """For `torch.distributed.checkpoint`: `dcp.save({"run": TrainingState(model, optimizer)}, checkpoint_id=path)`.

    It holds the model, one optimizer or several, what the layers have counted for balancing, and each rank's random
    state. Save and load it on all ranks, between steps.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer]):
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not isinstance(model, nn.Module) or not all(isinstance(each, Optimizer) for each in self.optimizers):
            found = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise ValueError(f"model and optimizer are {found}; they must be an nn.Module and an Optimizer, or a list")
        # torch takes the wrappers' names off too, but not those of tied parameters.
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            (model,) = model.children()
        self.model, self._gate = model, next(iter(named_gates(model).values()))

    def state_dict(self) -> dict[str, Any]:
        """A load fills what this gives, so parameters that have had no step get a stand-in state, and are listed."""
        from torch.distributed.checkpoint import state_dict as states  # slow to import

        unstepped = [number for number, (each, parameter) in enumerate(self._held()) if not each.state.get(parameter)]
        for optimizer in self.optimizers:
            _make_missing_state(optimizer)
        optimizers = [states.get_optimizer_state_dict(self.model, optimizer) for optimizer in self.optimizers]
        self._forget(unstepped)
        return {
            "version": VERSION,
            "model": states.get_model_state_dict(self.model),
            "optimizers": {str(number): each for number, each in enumerate(optimizers)},
            "unstepped": json.dumps(unstepped),
            "balance": running_sums(self.model),
            "random": random_states(self._gate.weight.device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint import state_dict as states

        if state["version"] != VERSION:
            raise ValueError(f"the checkpoint's format is version {state['version']}; this moedist reads {VERSION}")
        for number, optimizer in enumerate(self.optimizers):
            states.set_optimizer_state_dict(self.model, optimizer, state["optimizers"][str(number)])
        states.set_model_state_dict(self.model, state["model"])
        self._forget(json.loads(state["unstepped"]))
        set_running_sums(self.model, state["balance"])
        set_random_state(state["random"], self._gate.weight.device)

    def _held(self) -> list[tuple[Optimizer, Tensor]]:
        return [(each, parameter) for each in self.optimizers for parameter in parameters_of(each)]

    def _forget(self, numbers: Sequence[int]) -> None:
        held = self._held()
        for optimizer, parameter in (held[number] for number in numbers):
            optimizer.state.pop(parameter, None)


def _make_missing_state(optimizer: Optimizer) -> None:
    """By a step of size zero on those parameters alone, since only an optimizer knows what its state looks like."""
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
