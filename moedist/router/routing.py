"""`Routing`, the only routing state, and the packing of its bits."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.sizes import cdiv


def pack_bits(chosen: Tensor) -> Tensor:
    """bool [..., E] to uint8 [..., ⌈E/8⌉]."""
    bits = F.pad(chosen.to(torch.uint8), (0, -chosen.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits << torch.arange(8, dtype=torch.uint8, device=chosen.device)).sum(-1, dtype=torch.uint8)


def unpack_bits(bitmap: Tensor, num_experts: int) -> Tensor:
    """uint8 [..., ⌈E/8⌉] to bool [..., E]."""
    bits = bitmap[..., None] >> torch.arange(8, dtype=torch.uint8, device=bitmap.device) & 1
    return bits.flatten(-2)[..., :num_experts].bool()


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
        tokens, top_k = index.shape
        valid = (index >= 0) & (index < num_experts)
        mine, other = index[:, :, None], index[:, None, :]
        first = valid & ~(mine == other).tril(-1).any(-1)
        slot = ((other < mine) & first[:, None, :]).sum(-1)
        lands = valid[:, :, None] & (slot[:, :, None] == torch.arange(top_k, device=index.device))
        packed = torch.where(lands, weights.float()[:, :, None], 0).sum(1)
        expert = torch.where(first, index, 0)
        bitmap = index.new_zeros(tokens, cdiv(num_experts, 8)).scatter_add_(1, expert // 8, first.long() << expert % 8)
        return cls(bitmap.to(torch.uint8), packed, num_experts)

    def masked(self, real: Tensor) -> Self:
        """The routing in which tokens that are False in `real` [T] go nowhere."""
        real = real[:, None]
        return type(self)(self.bitmap * real, torch.where(real, self.weights, 0), self.num_experts)
