"""A layer's expert parameters: their shapes, how a module may store them, and one rank's share of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moedist.experts.replicas import Reduction, local_part
from moedist.runtime.shards import SAVE_SHARDS
from moedist.w4a16.weight import FrozenWeight


class Mlp(NamedTuple):
    """The weights and biases of G experts.

    up is [G, 2I, H] with the gate half first, or [G, I, H] without a gate; down is [G, H, I]; the biases are [G, ·]. up
    may also be [G, 2, I, H], which is how interleaved halves are seen without a copy.
    """

    up: Tensor
    down: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True)
class Storage:
    """How a module's parameters differ from an `Mlp`: matrices are [G, in, out], or gate and up outputs alternate."""

    transposed: bool = False
    interleaved: bool = False

    def view(self, stored: Mlp) -> Mlp:
        """The stored parameters in an `Mlp`'s shapes, which frozen matrices have already.

        That is differentiable, and copies no matrix.
        """
        up, down, up_bias, down_bias = stored
        if self.transposed and isinstance(up, Tensor):
            up, down = up.mT, down.mT
        if self.interleaved and isinstance(up, Tensor):
            up = up.unflatten(1, (-1, 2)).transpose(1, 2)
        return Mlp(up, down, self.gate_first(up_bias), down_bias)

    def gate_first(self, up_bias: Tensor | None) -> Tensor | None:
        return up_bias.unflatten(1, (-1, 2)).mT.flatten(1) if self.interleaved and up_bias is not None else up_bias


def as_stack(weight: Tensor) -> Tensor:
    """Return a weight of an `Mlp` as [G, N, K]. An interleaved one is copied, so do not hold on to the result."""
    return weight.flatten(1, -2)


def mesh_of(mlp: Mlp) -> DeviceMesh | None:
    """The mesh over which a layer with these parameters is sharded."""
    held = mlp.down.tiles if isinstance(mlp.down, FrozenWeight) else mlp.down
    return held.device_mesh if isinstance(held, DTensor) else None


@dataclass(frozen=True)
class RankShare:
    """This rank's experts, in an `Mlp`'s shapes. A frozen matrix is `Stored`.

    group: the ranks that hold the other experts.
    ranks: how many ranks' gradients are summed, replicas included.
    """

    local: Mlp
    group: dist.ProcessGroup | None = None
    ranks: int = 1

    @classmethod
    def of(cls, mlp: Mlp, storage: Storage, reduction: Reduction) -> Self:
        mesh, held = mesh_of(mlp), cast(Any, mlp)
        if isinstance(mlp.down, FrozenWeight):
            held = Mlp(held.up.stored, held.down.stored, *mlp[2:])
        if mesh is None:
            return cls(storage.view(held))
        local = Mlp._make(local_part(whole, reduction) if isinstance(whole, DTensor) else whole for whole in held)
        group = mesh.get_group(mesh.ndim - 1)
        if cast(list[int], mesh.get_coordinate())[-1] != group.rank():  # a pickled mesh keeps its coordinate
            raise ValueError(f"this layer holds another rank's experts; {SAVE_SHARDS}")
        return cls(storage.view(local), group, mesh.size())
