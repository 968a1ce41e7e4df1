"""Checkpoints that leave to the base model what a run does not train, and the fingerprint that ties them to it."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moedist.parallel import TrainingState, expert_parameters
from moedist.runtime.shards import held_by_rank, local_values
from moedist.train.models.causal_lm import CausalLM
from moedist.train.ranks import Ranks
from moedist.w4a16.weight import FrozenWeight


class RunState(TrainingState):
    """A `TrainingState` without the frozen experts and the model's `untrained` parameters."""

    def __init__(self, model: CausalLM, optimizers: Sequence[Optimizer]):
        super().__init__(model.module, optimizers, frozen_weights=False)
        self._untrained = model.untrained()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"model": {key: value for key, value in state["model"].items() if key not in self._untrained}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kept = {key: value for key, value in self._state_of(self.model).items() if key in self._untrained}
        super().load_state_dict(state | {"model": kept | state["model"]})

    def weights(self) -> dict[str, Any]:
        """The model's part of the state dict, which needs no other rank."""
        return {key: value for key, value in self._state_of(self.model).items() if key not in self._untrained}


def _left_out(module: nn.Module, untrained: Collection[str]) -> Iterator[tuple[str, Tensor, bool]]:
    """Yield each tensor that a checkpoint leaves out, and whether it is a stack of experts."""
    stacks = set(expert_parameters(module))
    for name, parameter in module.named_parameters():
        if name in untrained:
            yield name, parameter, parameter in stacks
    for name, part in module.named_modules():
        if isinstance(part, FrozenWeight):
            yield from ((key, value, True) for key, value in part.state_dict(prefix=f"{name}.").items())


def fingerprint(module: nn.Module, config: Mapping[str, Any], untrained: Collection[str], ranks: Ranks) -> str:
    """Hash the config and what checkpoints leave out, expert by expert, so that it is the same in any placement."""
    own = {}
    for name, tensor, is_stack in _left_out(module, untrained):
        values = local_values(tensor).cpu()
        for index, part in enumerate(
            values if is_stack else [values], held_by_rank(tensor)[0].start if is_stack else 0
        ):
            own[f"{name} {index}"] = hashlib.sha256(
                part.contiguous().view(-1).view(torch.uint8).numpy().data
            ).hexdigest()
    everyone = {key: digest for each in ranks.gather(own) for key, digest in each.items()}
    return hashlib.sha256(json.dumps([config, everyone], sort_keys=True, default=str).encode()).hexdigest()


def check_base(model: CausalLM, saved: str | None, checkpoint: Path | str, key: str) -> None:
    """Refuse a checkpoint that was made from another base model. `key` is what can name the right one."""
    if saved != model.base_fingerprint:
        raise ValueError(
            f"the base model is not the one that {checkpoint} was trained from: its config or its untrained weights "
            f"differ. Name a copy of the original as {key}, and for frozen experts keep the recipe's weight format "
            "and model.bf16_layers"
        )
