"""The routing that `Experts` is given: from a whole `MoE`, or a caller's own."""

from collections.abc import Callable

import torch
from torch import Tensor

from moedist.config import MAX_TOP_K
from moedist.router.routing import Routing, check_routing
from moedist.runtime.token_split import TokenSplit

# Maps the tokens to the shared experts' output. It is called while the tokens travel to the routed experts.
SharedFunction = Callable[[Tensor], Tensor]


class Routed:
    """What `MoE` hands to its experts. It is not a dataclass, because FSDP would round the weights in one to bf16.

    `counted` says that the routing comes from a `Gate`, which keeps the statistics and the tape itself. With a `split`
    the tokens are this rank's part of a DTensor.
    """

    def __init__(
        self, routing: Routing, shared: SharedFunction | None, counted: bool = True, split: TokenSplit | None = None
    ):
        self.routing, self.shared, self.counted, self.split = routing, shared, counted, split


def as_routing(x: Tensor, index: Tensor | Routing, weights: Tensor | None, num_experts: int) -> Routing:
    """Check a caller's choice of experts for the tokens x [..., H], and give it as a `Routing`."""
    tokens = x.numel() // x.shape[-1]
    if isinstance(index, Routing):
        if weights is not None:
            raise ValueError("a Routing holds its own weights; pass it without weights")
        check_routing(index, tokens, num_experts, x.device)
        return index
    if weights is None or index.ndim == 0 or weights.shape != index.shape:
        shape = None if weights is None else tuple(weights.shape)
        raise ValueError(f"index has the shape {tuple(index.shape)} and weights {shape}; both must be [..., k]")
    *leading, top_k = index.shape
    if (leading != [tokens] and leading != list(x.shape[:-1])) or not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(
            f"index has the shape {tuple(index.shape)}; it must hold 1 to {MAX_TOP_K} experts "
            f"for each of the {tokens} tokens, flat or with x's leading dimensions {tuple(x.shape[:-1])}"
        )
    if index.is_floating_point() or index.dtype == torch.bool:
        raise ValueError(f"index is {index.dtype}; it must hold integer expert indices")
    if not index.device == weights.device == x.device:
        raise ValueError(f"index is on {index.device} and weights on {weights.device}; both must be on {x.device}")
    if index.ndim != 2:
        index, weights = index.reshape(-1, top_k), weights.reshape(-1, top_k)
    return Routing.from_indices(index, weights, num_experts)
