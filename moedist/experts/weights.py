"""`Weights`: a layer's expert parameters as one rank sees them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.experts.replicas import Reduction, local_part


class Mlp(NamedTuple):
    """up [G, 2I, H] with the gate half first, or [G, I, H] without a gate; down [G, H, I]; and their biases [G, ·].

    up may also be [G, 2, I, H], which is how interleaved halves are seen without a copy.
    """

    up: Tensor
    down: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def with_contiguous_biases(self) -> "Mlp":
        return Mlp(self.up, self.down, *(None if bias is None else bias.contiguous() for bias in self[2:]))


@dataclass(frozen=True)
class Storage:
    """How a module's parameters differ from an `Mlp`: in matrices [G, in, out], or in gate and up outputs by turns."""

    transposed: bool = False
    interleaved: bool = False

    def view(self, stored: Mlp) -> Mlp:
        """Differentiable, and with no copy of a matrix."""
        up, down, up_bias, down_bias = stored
        if self.transposed:
            up, down = up.mT, down.mT
        if self.interleaved:
            up = up.unflatten(1, (-1, 2)).transpose(1, 2)
        return Mlp(up, down, self.gate_first(up_bias), down_bias)

    def gate_first(self, up_bias: Tensor | None) -> Tensor | None:
        return up_bias.unflatten(1, (-1, 2)).mT.flatten(1) if self.interleaved and up_bias is not None else up_bias


def as_stack(weight: Tensor) -> Tensor:
    """A weight of an `Mlp` as [G, N, K]. That copies an interleaved one, so the result is not for keeping."""
    return weight.flatten(1, -2)


@dataclass(frozen=True)
class Weights:
    """The parameters as they are stored, and this rank's experts of each.

    group: the ranks that hold the other experts.
    ranks: how many ranks' losses a gradient is the mean of. Replicas count too.
    """

    parameters: Mlp
    local: Mlp
    group: dist.ProcessGroup | None = None
    ranks: int = 1

    @classmethod
    def of(cls, mlp: Mlp, storage: Storage, reduction: Reduction | None = None) -> Self:
        """Without a `reduction`, they are not for a backward."""
        if not isinstance(mlp.down, DTensor):
            return cls(mlp, storage.view(mlp))
        mesh = mlp.down.device_mesh
        local = Mlp._make(local_part(whole, reduction) if isinstance(whole, DTensor) else whole for whole in mlp)
        return cls(mlp, storage.view(local), mesh.get_group(mesh.ndim - 1), mesh.size())

    def stamp(self) -> list[tuple[int, ...]]:
        """What any change of a matrix that torch records will move. A DTensor and its local tensor count apart."""
        return [
            (
                0 if whole.is_inference() else whole._version,
                0 if part.is_inference() else part._version,
                part.data_ptr(),
            )
            for whole, part in ((self.parameters.up, self.local.up), (self.parameters.down, self.local.down))
        ]
