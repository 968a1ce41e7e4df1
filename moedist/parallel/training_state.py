"""`TrainingState`: all that a run must save, in a form that does not depend on the number of ranks."""

import contextlib
import warnings
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from moedist.comm.agreement import of_each_rank
from moedist.experts.state import NO_EXPERTS, expert_layers
from moedist.model.balance import running_sums, set_running_sums
from moedist.model.routers import named_blocks
from moedist.parallel.optimizer_states import OptimizerStates
from moedist.parallel.random_state import random_states, set_random_state
from moedist.parallel.stage_layout import StageLayout
from moedist.router.gate import has_gate, named_gates
from moedist.runtime.checks import check_choice
from moedist.runtime.wrappers import plain_parameter_names, plain_path, unwrapped
from moedist.w4a16.weight import FIELDS, FrozenWeight

VERSION = 1
# A load fails on a key that its checkpoint lacks, and those of moedist 0.1.0 must load. So newer records get no keys of
# their own. They are in one tuple, which a checkpoint stores whole, under the key where that release has a string.
RECORDS = "unstepped"
WHOLE_NAMES = "keep the names that the layers have in the whole model, as an nn.ModuleDict can"


class TrainingState:
    """All that a run saves and resumes with `torch.distributed.checkpoint`.

    It holds the model, one optimizer or several, what the layers have counted for balancing, and each rank's random
    state. Save it with `dcp.save({"run": TrainingState(model, optimizer)}, checkpoint_id=path)`. Save and load on all
    ranks, between steps. In a pipeline, `model` is the module of this rank's stage, or a list of its stages' modules.
    With `flashoptim_format`, a FlashOptim optimizer's state has that library's own form, which fits one sharding only.
    With `frozen_weights=False`, frozen weights are neither saved nor loaded.
    """

    def __init__(
        self, model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer], *,
        flashoptim_format: bool = False, frozen_weights: bool = True,
    ):  # fmt: skip
        check_choice("frozen_weights", frozen_weights, (False, True))
        self._flashoptim_format, self._frozen_weights = flashoptim_format, frozen_weights
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        modules = list(model) if isinstance(model, list | tuple) and model else [model]
        kinds = [isinstance(each, nn.Module) for each in modules] + [isinstance(o, Optimizer) for o in self.optimizers]
        if not all(kinds):
            found = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise ValueError(f"model and optimizer are {found}; they must be an nn.Module and an Optimizer, or lists")
        # torch takes the wrappers' names off too, but not those of tied parameters.
        self._modules: list[nn.Module] = [unwrapped(each) for each in modules]  # type: ignore[arg-type]
        self.model = self._modules[0] if len(modules) == 1 else nn.ModuleList(self._modules)
        self._has_experts = has_gate(self.model) or bool(expert_layers(self.model))
        if not self._has_experts and (not dist.is_initialized() or dist.get_world_size() == 1):
            raise ValueError(f"model has no experts; {NO_EXPERTS}")
        self._names()

    def state_dict(self) -> dict[str, Any]:
        layout = self._layout()
        if repeated := layout.repeated_name():
            warnings.warn(
                f"several stages have a parameter {repeated}, and under one key a checkpoint keeps only one of them; "
                f"{WHOLE_NAMES}, or give each stage's TrainingState a key of its own",
                stacklevel=2,
            )
        optimizers, record = self._optimizer_states().state_dict()
        with layout.balancing_by_stage():
            balance, of_blocks = (running_sums(self._routers(find)) for find in (named_gates, named_blocks))
        counts = {name: sums["counts"].tolist() for name, sums in of_blocks.items()}
        writer = layout.kind if repeated else None
        return {
            "version": VERSION,
            "optimizers": optimizers,
            RECORDS: (layout.of_each_kind(record), repeated, writer, layout.of_each_kind(counts)),
            "model": {key: value for module in self._modules for key, value in self._state_of(module).items()},
            "balance": balance,
            "random": random_states(self._device()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] != VERSION:
            raise ValueError(f"the checkpoint's format is version {state['version']}; this moedist reads {VERSION}")
        layout = self._layout()
        stored = state[RECORDS]
        records, repeated, writer, counts = (stored, None, None, []) if isinstance(stored, str) else stored
        if repeated and len(writers := of_each_rank(writer)) > len(set(writers)) == 1:
            raise ValueError(f"several stages saved a parameter {repeated}, and the checkpoint has one; {WHOLE_NAMES}")
        self._optimizer_states().load_state_dict(state["optimizers"], records)
        self._load_modules(state["model"])
        # Of two stages that have a block of one name, the writer's own comes first.
        of_blocks = {name: {"counts": torch.tensor(each, device="cpu")} for name, each in ChainMap(*counts).items()}
        with layout.balancing_by_stage():
            set_running_sums(self._routers(named_gates), state["balance"])
            set_running_sums(self._routers(named_blocks), of_blocks)
        set_random_state(state["random"], self._device())

    def _names(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        for module in self._modules:
            for parameter, name in plain_parameter_names(module).items():
                if named.setdefault(name, parameter) is not parameter:
                    raise ValueError(f"several of model's stages have a parameter {name}; {WHOLE_NAMES}")
        return named

    def _routers(self, find: Callable[[nn.Module], dict[str, Any]]) -> dict[str, Any]:
        return {name: router for module in self._modules for name, router in find(module).items()}

    def _layout(self) -> StageLayout:
        layout = StageLayout(self._modules, self._names(), self._has_experts)
        if not layout.has_experts:
            raise ValueError(f"model has no experts on any rank; {NO_EXPERTS}")
        return layout

    def _optimizer_states(self) -> OptimizerStates:
        return OptimizerStates(self._modules, self.optimizers, self._flashoptim_format)

    def _state_of(self, module: nn.Module) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict as states  # slow to import

        with contextlib.ExitStack() as hooks:
            for weight in () if self._frozen_weights else set(_frozen(module).values()):
                hooks.enter_context(weight.register_state_dict_post_hook(_leave_out))
            return states.get_model_state_dict(module)

    def _load_modules(self, state: dict[str, Any]) -> None:
        keys = [set(self._state_of(each)) for each in self._modules] if len(self._modules) > 1 else [set(state)]
        if unexpected := state.keys() - set().union(*keys):
            raise ValueError(f"the model has no {min(unexpected)}; load into the model that was saved")
        for module, own in zip(self._modules, keys, strict=True):
            self._load(module, {key: value for key, value in state.items() if key in own})

    def _load(self, module: nn.Module, state: dict[str, Any]) -> None:
        """Load one module. Frozen weights load apart, since torch finds only parameters' keys inside a wrapper."""
        from torch.distributed.checkpoint import state_dict as states

        frozen = _frozen(module)
        for name, weight in frozen.items():
            fields = {field: state.pop(f"{name}.{field}") for field in FIELDS if f"{name}.{field}" in state}
            if self._frozen_weights:
                weight.load_state_dict(fields)
        found = states.set_model_state_dict(module, state, options=states.StateDictOptions(strict=not frozen))
        owners = {key: module.get_submodule(key.rpartition(".")[0]) for key in found.missing_keys}
        if missing := [key for key, owner in owners.items() if not isinstance(owner, FrozenWeight)]:
            raise ValueError(f"the checkpoint has no {missing[0]}; load it into the model that it was saved from")
        if found.unexpected_keys:
            raise ValueError(f"the model has no {found.unexpected_keys[0]}; load into the model that was saved")

    def _device(self) -> torch.device:
        return next(self.model.parameters()).device


def _frozen(model: nn.Module) -> dict[str, FrozenWeight]:
    """Find the frozen weights, by the names that they have without wrappers."""
    modules = model.named_modules(remove_duplicate=False)
    frozen = {name: module for name, module in modules if isinstance(module, FrozenWeight)}
    return {".".join(plain_path(model, name.split("."))): weight for name, weight in frozen.items()}


def _leave_out(weight: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Drop a frozen weight's fields at once, since they are copies."""
    for field in FIELDS:
        del state[prefix + field]
