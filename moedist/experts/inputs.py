"""A caller's own routing, checked and turned into a `Routing`."""

import torch
from torch import Tensor

from moedist.checks import check_tensor
from moedist.config import MAX_TOP_K
from moedist.router.maps import check_bits
from moedist.router.routing import Routing
from moedist.sizes import cdiv


def as_routing(x: Tensor, index: Tensor | Routing, weights: Tensor | None, num_experts: int) -> Routing:
    """For the tokens x [..., H]."""
    tokens = x.numel() // x.shape[-1]
    if isinstance(index, Routing):
        if weights is not None:
            raise ValueError("a Routing holds its own weights; pass it without weights")
        _check_routing(index, tokens, num_experts, x.device)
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
    return Routing.from_indices(index.reshape(-1, top_k), weights.reshape(-1, top_k), num_experts)


def _check_routing(routing: Routing, tokens: int, num_experts: int, device: torch.device) -> None:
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
