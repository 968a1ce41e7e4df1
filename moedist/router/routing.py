"""`Routing`, the only routing state."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moedist.router.maps import indices_to_bitmap


@dataclass(frozen=True)
class Routing:
    """Which experts each token goes to, and with what weights.

    bitmap: uint8 [T, ⌈E/8⌉]. Expert e is bit e % 8 of byte e // 8. A row has at most k bits.
    weights: float32 [T, k], in ascending expert order with zeros after, so an expert's slot is its count of lower bits.

    With E = 10 and k = 3, a token that gives 0.7 to expert 9 and 0.3 to expert 2 has the bitmap row [0b100, 0b10] and
    the weights [0.3, 0.7, 0].
    """

    bitmap: Tensor
    weights: Tensor
    num_experts: int

    @property
    def device(self) -> torch.device:
        return self.bitmap.device

    @classmethod
    def from_indices(cls, index: Tensor, weights: Tensor, num_experts: int) -> Self:
        """From expert indices and weights [T, k] in any order; differentiable in the weights.

        An index outside [0, E) is skipped and gets zero gradient. Duplicates add their weights.
        """
        index = index.long()
        top_k = index.shape[1]
        valid = (index >= 0) & (index < num_experts)
        mine, other = index[:, :, None], index[:, None, :]
        first = valid & ~(mine == other).tril(-1).any(-1)
        slot = ((other < mine) & first[:, None, :]).sum(-1)
        lands = valid[:, :, None] & (slot[:, :, None] == torch.arange(top_k, device=index.device))
        packed = torch.where(lands, weights.float()[:, :, None], 0).sum(1)
        return cls(indices_to_bitmap(index, num_experts), packed, num_experts)

    def masked(self, real: Tensor | None) -> Self:
        """The routing in which tokens that are False in `real` [T] go nowhere."""
        if real is None:
            return self
        real = real[:, None]
        return type(self)(self.bitmap * real, torch.where(real, self.weights, 0), self.num_experts)
