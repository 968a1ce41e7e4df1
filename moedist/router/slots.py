"""Moving weights into a `Routing`'s slots, and their gradients back.

*Moves* are int32 [T, k]: the slot to which each given weight goes, or k for one that goes nowhere.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.router.maps import indices_to_bitmap
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import cdiv


def empty_slots(weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Room for a `Routing`'s weights and bitmap, and for the moves."""
    bitmap = weights.new_empty(weights.shape[0], cdiv(int(num_experts), 8), dtype=torch.uint8)
    packed, moves = (weights.new_empty(weights.shape, dtype=dtype) for dtype in (torch.float32, torch.int32))
    return packed, bitmap, moves


@with_kernel(lambda _, weights, num_experts: empty_slots(weights, num_experts))
def sort_indices(index: Tensor, weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A `Routing`'s weights and bitmap from integer indices and their weights, both [T, k], and the moves."""
    index, top_k = index.long(), index.shape[1]
    valid = (index >= 0) & (index < num_experts)
    mine, other = index[:, :, None], index[:, None, :]
    first = valid & ~(mine == other).tril(-1).any(-1)
    moves = torch.where(valid, ((other < mine) & first[:, None, :]).sum(-1), top_k)
    lands = moves[:, :, None] == torch.arange(top_k, device=index.device)
    packed = torch.where(lands, weights.float()[:, :, None], 0).sum(1)
    return packed, indices_to_bitmap(index, num_experts), moves.int().contiguous()


@with_kernel(lambda moves, _, dtype: moves.new_empty(moves.shape, dtype=dtype))
def gather_slots(moves: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """For each move, the value in the slot [T, k] that it leads to, or zero."""
    return F.pad(slots, (0, 1)).gather(1, moves.long()).to(dtype)
