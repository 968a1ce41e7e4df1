"""Refusing an optimizer step on experts whose replicas FSDP was not told about.

With a slice of a mesh given to `shard_experts`, nothing but `fully_shard` on the experts reduces their gradients over
the other ranks. Only outside a forward do the parameters show which ranks FSDP covers.
"""

import functools
import weakref
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moedist.layer import MoE

_watched: weakref.WeakSet[MoE] = weakref.WeakSet()


def watch(model: nn.Module) -> None:
    _install()
    _watched.update(module for module in model.modules() if isinstance(module, MoE))


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(*_: Any) -> None:
    for layer in _watched:
        gate = layer.gate.weight
        if not isinstance(gate, DTensor):
            continue
        for shard in layer.experts.parameters():
            if isinstance(shard, DTensor) and shard.grad is not None:
                _check_ranks(gate.device_mesh.size(), shard.device_mesh.size())


def _check_ranks(dense: int, experts: int) -> None:
    if dense != experts:
        raise ValueError(
            f"FSDP averages over {dense} ranks, and the experts over {experts}; give shard_experts a "
            "(replicas, experts) mesh of all FSDP's ranks, or fully_shard the experts over the replicas"
        )
