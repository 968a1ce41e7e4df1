"""`TrainingState`: all that a run must save, in a form that does not depend on the number of ranks."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from moedist.experts.state import NO_EXPERTS, expert_layers
from moedist.model.balance import block_counts, running_sums, set_block_counts, set_running_sums
from moedist.parallel.optimizer_states import OptimizerStates
from moedist.parallel.random_state import random_states, set_random_state
from moedist.router.gate import Gate
from moedist.runtime.checks import check_choice
from moedist.runtime.wrappers import plain_path, unwrapped
from moedist.w4a16.weight import FIELDS, FrozenWeight

VERSION = 1


class TrainingState:
    """All that a run saves and resumes with `torch.distributed.checkpoint`.

    It holds the model, one optimizer or several, what the layers have counted for balancing, and each rank's random
    state. Save it with `dcp.save({"run": TrainingState(model, optimizer)}, checkpoint_id=path)`. Save and load on all
    ranks, between steps. With `flashoptim_format`, a FlashOptim optimizer's state has that library's own form, which
    fits one sharding only. With `frozen_weights=False`, frozen weights are neither saved nor loaded.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], *, flashoptim_format: bool = False,
        frozen_weights: bool = True,
    ):  # fmt: skip
        check_choice("frozen_weights", frozen_weights, (False, True))
        self._flashoptim_format, self._frozen_weights = flashoptim_format, frozen_weights
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not isinstance(model, nn.Module) or not all(isinstance(each, Optimizer) for each in self.optimizers):
            found = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise ValueError(f"model and optimizer are {found}; they must be an nn.Module and an Optimizer, or a list")
        model = unwrapped(model)  # torch takes the wrappers' names off too, but not those of tied parameters
        self.model, self._balanced = model, any(isinstance(module, Gate) for module in model.modules())
        if not self._balanced and not expert_layers(model):
            raise ValueError(f"model has no experts; {NO_EXPERTS}")

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **OptimizerStates(self.model, self.optimizers, self._flashoptim_format).state_dict(),
            "model": self._model_state(),
            "balance": running_sums(self.model) if self._balanced else {},
            # A load fails on a key that the checkpoint lacks, so these counts share one that all checkpoints have.
            "random": (random_states(self._device()), block_counts(self.model)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] != VERSION:
            raise ValueError(f"the checkpoint's format is version {state['version']}; this moedist reads {VERSION}")
        OptimizerStates(self.model, self.optimizers, self._flashoptim_format).load_state_dict(state)
        self._load_model(dict(state["model"]))
        if self._balanced:
            set_running_sums(self.model, state["balance"])
        random, counts = (state["random"], {}) if isinstance(state["random"], str) else state["random"]
        set_block_counts(self.model, counts)
        set_random_state(random, self._device())

    def _frozen(self) -> dict[str, FrozenWeight]:
        """The frozen weights, by the names that they have without wrappers."""
        modules = self.model.named_modules(remove_duplicate=False)
        frozen = {name: module for name, module in modules if isinstance(module, FrozenWeight)}
        return {".".join(plain_path(self.model, name.split("."))): weight for name, weight in frozen.items()}

    def _model_state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict as states  # slow to import

        with contextlib.ExitStack() as hooks:
            for weight in () if self._frozen_weights else set(self._frozen().values()):
                hooks.enter_context(weight.register_state_dict_post_hook(_leave_out))
            return states.get_model_state_dict(self.model)

    def _load_model(self, state: dict[str, Any]) -> None:
        """torch finds a key inside a wrapper by its parameter, which a frozen weight's lack. So those load apart."""
        from torch.distributed.checkpoint import state_dict as states

        frozen = self._frozen()
        for name, weight in frozen.items():
            fields = {field: state.pop(f"{name}.{field}") for field in FIELDS if f"{name}.{field}" in state}
            if self._frozen_weights:
                weight.load_state_dict(fields)
        found = states.set_model_state_dict(self.model, state, options=states.StateDictOptions(strict=not frozen))
        owners = {key: self.model.get_submodule(key.rpartition(".")[0]) for key in found.missing_keys}
        if missing := [key for key, owner in owners.items() if not isinstance(owner, FrozenWeight)]:
            raise ValueError(f"the checkpoint has no {missing[0]}; load it into the model that it was saved from")
        if found.unexpected_keys:
            raise ValueError(f"the model has no {found.unexpected_keys[0]}; load into the model that was saved")

    def _device(self) -> torch.device:
        return next(self.model.parameters()).device


def _leave_out(weight: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Drop a frozen weight's fields at once, since they are copies."""
    for field in FIELDS:
        del state[prefix + field]
