"""Permute rows into the order of their experts or ranks, and sum them back per token. Rows may have any stride."""

import torch
from torch import Tensor

from moedist.quant.formats import E4M3_GAIN
from moedist.quant.formats.floats import decode_e4m3
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda rows, source: rows.new_empty(source.shape[0], rows.shape[1]))
def permute(rows: Tensor, source: Tensor) -> Tensor:
    """out[p] = rows[source[p]], or zeros where the source is −1."""
    out, listed = rows.new_zeros(len(source), rows.shape[1]), source >= 0
    out[listed] = rows[source[listed]]
    return out


@with_kernel(lambda pairs, position, dtype, *_: pairs.new_empty(position.shape[0], pairs.shape[1], dtype=dtype))
def unpermute(pairs: Tensor, position: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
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
    """Unpermute one value per token-expert pair [P] to [rows, slots], with zero where the position is −1."""
    return unpermute(values[:, None], position.view(-1, 1), values.dtype).view_as(position)
