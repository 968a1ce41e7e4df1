"""`Weights`: a layer's expert parameters as one rank sees them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.experts.replicas import Reduction, local_part


class Mlp(NamedTuple):
    """up [G, 2I, H] with the gate half first, or [G, I, H] without a gate; down [G, H, I]; and their biases [G, ·]."""

    up: Tensor
    down: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def with_contiguous_biases(self) -> "Mlp":
        return Mlp(self.up, self.down, *(None if bias is None else bias.contiguous() for bias in self[2:]))


@dataclass(frozen=True)
class Weights:
    """The parameters, and this rank's experts of each.

    group: the ranks that hold the other experts.
    ranks: how many ranks' losses a gradient is the mean of. Replicas count too.
    """

    parameters: Mlp
    local: Mlp
    group: dist.ProcessGroup | None = None
    ranks: int = 1

    @classmethod
    def of(cls, mlp: Mlp, reduction: Reduction | None = None) -> Self:
        """Without a `reduction`, they are not for a backward."""
        if not isinstance(mlp.down, DTensor):
            return cls(mlp, mlp)
        mesh = mlp.down.device_mesh
        local = Mlp._make(local_part(whole, reduction) if isinstance(whole, DTensor) else whole for whole in mlp)
        return cls(mlp, local, mesh.get_group(mesh.ndim - 1), mesh.size())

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
