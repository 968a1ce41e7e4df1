"""`TrainingState`: all that a run must save, in a form that does not depend on the number of ranks."""

import json
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from moedist.balance import running_sums, set_running_sums
from moedist.router.gate import named_gates

VERSION = 1


class TrainingState:
    """For `torch.distributed.checkpoint`: `dcp.save({"run": TrainingState(model, optimizer)}, checkpoint_id=path)`.

    It holds the model, the optimizer, what the layers have counted for balancing, and each rank's random state. Save
    and load it on all ranks, between steps.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer):
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
            found = f"{type(model).__name__} and {type(optimizer).__name__}"
            raise ValueError(f"model and optimizer are {found}; they must be an nn.Module and an Optimizer")
        named_gates(model)
        self.model, self.optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict  # slow to import

        fresh = not self.optimizer.state
        if fresh and any(parameter.grad is not None for parameter in self.model.parameters()):
            # torch would take the optimizer for one without state, and load none.
            raise ValueError("the model has gradients and the optimizer has no state yet; call zero_grad() first")
        model, optimizer = get_state_dict(self.model, self.optimizer)
        if fresh:  # torch made the state by taking a step, which Adam must not count
            for state in self.optimizer.state.values():
                state.get("step", torch.zeros(())).zero_()
        parts = {"model": model, "optimizer": optimizer, "balance": running_sums(self.model)}
        return {"version": VERSION, **parts, "random": _random_states(self._device())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        if state["version"] != VERSION:
            raise ValueError(f"the checkpoint's format is version {state['version']}; this moedist reads {VERSION}")
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        set_running_sums(self.model, state["balance"])
        _set_random_state(state["random"], self._device())

    def _device(self) -> torch.device:
        return next(iter(named_gates(self.model).values())).weight.device


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    own = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **own}


def _random_states(device: torch.device) -> str:
    """Those of all ranks, as one text. A checkpoint keeps one rank's copy of a plain value, and no shape may hold W."""
    states: list[Any] = [{kind: _hex(generator.get_state()) for kind, generator in _generators(device).items()}]
    if dist.is_initialized():
        own, states = states[0], [None] * dist.get_world_size()
        dist.all_gather_object(states, own)
    return json.dumps(states)


def _hex(state: Tensor) -> str:
    return state.numpy().tobytes().hex()


def _set_random_state(saved: str, device: torch.device) -> None:
    """A rank that is new joins the others if they were in step, and otherwise gets a stream of its own."""
    rank, by_rank = dist.get_rank() if dist.is_initialized() else 0, json.loads(saved)
    for kind, generator in _generators(device).items():
        states = [states[kind] for states in by_rank if kind in states]
        if rank < len(states) or len(set(states)) == 1:
            generator.set_state(torch.frombuffer(bytearray.fromhex(states[rank % len(states)]), dtype=torch.uint8))
        else:
            generator.manual_seed(zlib.crc32(f"{saved}{kind}{rank}".encode()))
