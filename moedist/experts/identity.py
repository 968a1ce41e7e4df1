"""`Identity`: how the ranks know one sharded layer from another, and how this process finds its own."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moedist.comm.agreement import of_all_ranks
from moedist.comm.whereabouts import LAYER_NAMES
from moedist.runtime.shards import SAVE_SHARDS

# The sharded layers, with their copies, and the models that `shard_experts` was given.
SHARDED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Identity:
    """A sharded layer's number. A copy of the layer keeps it, since the other ranks may not have made a copy.

    number: the same on all of the layer's ranks. `on_device` holds it for compiled code.
    """

    def __init__(self, layer: nn.Module, name: str, number: int, device: str):
        with torch.inference_mode(False):
            self.number, self.on_device = number, torch.tensor(number, dtype=torch.int32, device=device)
        self._name, self._rank = name, dist.get_rank()
        self._enter(layer)

    def _enter(self, layer: nn.Module | None) -> None:
        LAYER_NAMES.setdefault(self.number, self._name)
        self._layer = None if layer is None else weakref.ref(layer)
        SHARDED.update([] if layer is None else [layer])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layer": self._layer and self._layer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if dist.is_initialized() and state["_rank"] != dist.get_rank():
            raise ValueError(
                f"this pickle holds only rank {state['_rank']}'s experts, and rank {dist.get_rank()} is loading it; "
                f"{SAVE_SHARDS}"
            )
        vars(self).update(state)
        self._enter(state["_layer"])


def identify(model: nn.Module, layers: Mapping[str, nn.Module], mesh: DeviceMesh) -> dict[nn.Module, Identity]:
    """Give the model's layers numbers that no rank of the mesh has used. All of them must call it."""
    SHARDED.add(model)
    first = max(of_all_ranks(max(LAYER_NAMES, default=0), mesh)) + 1
    numbered = enumerate(layers.items(), first)
    return {layer: Identity(layer, name, number, mesh.device_type) for number, (name, layer) in numbered}


def belongs_to_sharded_model(parameters: Iterable[Tensor]) -> bool:
    held = set(parameters)
    return any(not held.isdisjoint(module.parameters()) for module in SHARDED)
