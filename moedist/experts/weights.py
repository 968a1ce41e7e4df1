"""`Weights`: a layer's expert parameters as one rank sees them."""

from dataclasses import dataclass
from typing import Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Weights:
    """`gate_up_proj` and `down_proj`, this rank's experts of each, and the ranks that hold the others."""

    parameters: tuple[Tensor, Tensor]
    local: tuple[Tensor, Tensor]
    group: dist.ProcessGroup | None

    @classmethod
    def of(cls, gate_up: Tensor, down: Tensor) -> Self:
        if isinstance(gate_up, DTensor) and isinstance(down, DTensor):
            return cls((gate_up, down), (gate_up.to_local(), down.to_local()), down.device_mesh.get_group())
        return cls((gate_up, down), (gate_up, down), None)

    def stamp(self) -> list[tuple[int, ...]]:
        """What any change that torch records will move. A DTensor and its local tensor count their changes apart."""
        return [
            (
                0 if whole.is_inference() else whole._version,
                0 if part.is_inference() else part._version,
                part.data_ptr(),
            )
            for whole, part in zip(self.parameters, self.local, strict=True)
        ]
