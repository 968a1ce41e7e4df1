"""Rows into an `Order` and back. Both read rows of any stride."""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant.floats import decode_e4m3
from moedist.quant.formats import E4M3_GAIN


@with_kernel
def gather_pairs(rows: Tensor, source: Tensor) -> Tensor:
    """out[p] = rows[source[p]], or zeros where the source is −1."""
    out, listed = rows.new_zeros(len(source), rows.shape[1]), source >= 0
    out[listed] = rows[source[listed]]
    return out


@with_kernel
def sum_pairs(pairs: Tensor, position: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    """out[t] = Σ pairs[position[t, s]] over the slots s that are not −1: in float32, in slot order, without atomics.

    With outer `scales` [P], the pairs are the codes of the format "e4m3".
    """
    if scales is not None:
        pairs = decode_e4m3(pairs) * (scales * E4M3_GAIN)[:, None]
    out = torch.zeros(len(position), pairs.shape[1], dtype=torch.float32, device=pairs.device)
    for slot in position.T:
        listed = slot >= 0
        out[listed] += pairs[slot[listed]].float()
    return out.to(dtype)


def per_slot(values: Tensor, position: Tensor) -> Tensor:
    """One value per pair [P] as [rows, slots], zero where the position is −1."""
    return sum_pairs(values[:, None], position.view(-1, 1), values.dtype).view_as(position)
