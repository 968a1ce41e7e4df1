"""Unquantized rows into an `Order` and back. Both read rows of any stride."""

import torch
from torch import Tensor

from moedist.backend import with_kernel


@with_kernel
def gather_pairs(rows: Tensor, source: Tensor) -> Tensor:
    """out[p] = rows[source[p]]."""
    return rows.index_select(0, source)


@with_kernel
def sum_pairs(pairs: Tensor, position: Tensor, dtype: torch.dtype) -> Tensor:
    """out[t] = Σ pairs[position[t, s]] over the slots s that are not −1: in float32, in slot order, without atomics."""
    out = torch.zeros(len(position), pairs.shape[1], dtype=torch.float32, device=pairs.device)
    for slot in position.T:
        listed = slot >= 0
        out[listed] += pairs[slot[listed]].float()
    return out.to(dtype)
