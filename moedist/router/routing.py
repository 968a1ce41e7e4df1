"""`Routing`: the router's choice of experts and their weights, which is all the routing state that a layer keeps."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moedist.config import MAX_TOP_K
from moedist.router.maps import INDEX_DTYPES, check_bits
from moedist.router.ops import routing_of_indices
from moedist.runtime.checks import check_integer, check_tensor
from moedist.runtime.sizes import cdiv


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
        """Build a routing from expert indices and weights [T, k] in any order. It is differentiable in the weights.

        An index outside [0, E) is skipped and gets zero gradient. Duplicates add their weights.
        """
        if index.ndim != 2 or weights.device != index.device:
            raise ValueError(
                f"index is {tuple(index.shape)} on {index.device} and weights are on {weights.device}; "
                "both must be [T, k] on one device"
            )
        check_integer("num_experts", num_experts := int(num_experts))
        index = index if index.dtype in INDEX_DTYPES else index.long()
        weights = weights if weights.shape == index.shape else weights.expand(index.shape)
        weights, bitmap = routing_of_indices(index, weights, num_experts)
        return cls(bitmap, weights, num_experts)

    def of_tokens(self, tokens: slice) -> Self:
        return type(self)(self.bitmap[tokens], self.weights[tokens], self.num_experts)

    def masked(self, mask: Tensor | None) -> Self:
        """The routing in which tokens that are False in `mask` [T] go nowhere."""
        if mask is None:
            return self
        mask = mask[:, None]
        return type(self)(self.bitmap * mask, torch.where(mask, self.weights, 0), self.num_experts)


def check_routing(routing: Routing, tokens: int, num_experts: int, device: torch.device) -> None:
    bitmap, weights = routing.bitmap, routing.weights
    if routing.num_experts != num_experts:
        raise ValueError(f"the Routing is over {routing.num_experts} experts; it must be over {num_experts}")
    check_tensor("the Routing's bitmap", bitmap, torch.uint8, (tokens, cdiv(num_experts, 8)), device)
    fits = weights.ndim == 2 and weights.shape[0] == tokens and 1 <= weights.shape[1] <= MAX_TOP_K
    if not fits or (weights.dtype, weights.device) != (torch.float32, device):
        raise ValueError(
            f"the Routing's weights are {weights.dtype} {tuple(weights.shape)} on {weights.device}; "
            f"they must be torch.float32 ({tokens}, k) on {device}, with k from 1 to {MAX_TOP_K}"
        )
    check_bits("the Routing", bitmap, num_experts, weights.shape[1])
