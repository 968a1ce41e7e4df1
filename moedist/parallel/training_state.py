"""`TrainingState`: all that a run must save, in a form that does not depend on the number of ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from moedist.experts.state import NO_EXPERTS, expert_layers
from moedist.model.balance import running_sums, set_running_sums
from moedist.parallel.optimizer_states import OptimizerStates
from moedist.parallel.random_state import random_states, set_random_state
from moedist.router.gate import Gate
from moedist.runtime.wrappers import unwrapped

VERSION = 1


class TrainingState:
    """All that a run saves and resumes with `torch.distributed.checkpoint`.

    It holds the model, one optimizer or several, what the layers have counted for balancing, and each rank's random
    state. Save it with `dcp.save({"run": TrainingState(model, optimizer)}, checkpoint_id=path)`. Save and load on all
    ranks, between steps. With `flashoptim_format`, a FlashOptim optimizer's state has that library's own form, which
    fits one sharding only.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], *, flashoptim_format: bool = False
    ):
        self._flashoptim_format = flashoptim_format
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not isinstance(model, nn.Module) or not all(isinstance(each, Optimizer) for each in self.optimizers):
            found = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise ValueError(f"model and optimizer are {found}; they must be an nn.Module and an Optimizer, or a list")
        model = unwrapped(model)  # torch takes the wrappers' names off too, but not those of tied parameters
        self.model, self._balanced = model, any(isinstance(module, Gate) for module in model.modules())
        if not self._balanced and not expert_layers(model):
            raise ValueError(f"model has no experts; {NO_EXPERTS}")

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict as states  # slow to import

        return {
            "version": VERSION,
            **OptimizerStates(self.model, self.optimizers, self._flashoptim_format).state_dict(),
            "model": states.get_model_state_dict(self.model),
            "balance": running_sums(self.model) if self._balanced else {},
            "random": random_states(self._device()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint import state_dict as states

        if state["version"] != VERSION:
            raise ValueError(f"the checkpoint's format is version {state['version']}; this moedist reads {VERSION}")
        OptimizerStates(self.model, self.optimizers, self._flashoptim_format).load_state_dict(state)
        states.set_model_state_dict(self.model, state["model"])
        if self._balanced:
            set_running_sums(self.model, state["balance"])
        set_random_state(state["random"], self._device())

    def _device(self) -> torch.device:
        return next(self.model.parameters()).device
