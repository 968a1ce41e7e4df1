"""Summing results for each token: over its pairs on an expert's rank, and then over the ranks that return them.

Sums are in float32 and in slot order, without atomics. Both ops fill buffers that they are given, whose rows may be
strided. The routing weights' gradients go along in the same launch.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moedist.comm.layout import Packed
from moedist.comm.packing import Run
from moedist.quant.formats import E4M3_GAIN
from moedist.quant.formats.floats import decode_e4m3
from moedist.runtime.kernels import with_kernel


class Sums(NamedTuple):
    """A row of values for each token, and in a backward the gradients of its k routing weights."""

    values: Tensor
    weights: Tensor | None

    @classmethod
    def empty(cls, position: Tensor, width: int, dtype: torch.dtype, top_k: int) -> Self:
        weights = position.new_empty(position.shape[0], top_k, dtype=torch.float32) if top_k else None
        return cls(position.new_empty(position.shape[0], width, dtype=dtype), weights)


def _summed(rows: Tensor, position: Tensor) -> Tensor:
    out = torch.zeros(len(position), rows.shape[1], dtype=torch.float32, device=rows.device)
    for slot in position.T:
        out[slot >= 0] += rows[slot[slot >= 0]].float()
    return out


@with_kernel(lambda *_: None)
def sum_pairs(results: Tensor, d_weights: Tensor | None, position: Tensor, out: Sums) -> None:
    """out.values[t] = Σ results[position[t, s]], and out.weights[t, s] = d_weights[position[t, s]].

    A position of −1 counts as zeros, and so do any further columns of `out`.
    """
    out.values.zero_()[:, : results.shape[1]] = _summed(results, position)
    if d_weights is not None and out.weights is not None:
        out.weights.zero_()[:, : position.shape[1]] = _summed(d_weights[:, None], position.view(-1, 1)).view_as(
            position
        )


@with_kernel(lambda *_: None)
def sum_ranks(returned: Packed, position: Tensor, run: Run, out: Sums) -> None:
    """out[t] = Σ returned[position[t, s]] for each token t of `run`. Quantized rows must be in the format "e4m3"."""
    rows, tokens = returned.rows, slice(run[0], sum(run))
    if not isinstance(rows, Tensor):
        rows = decode_e4m3(rows.codes) * (rows.outer_scale * E4M3_GAIN)[:, None]
    out.values[tokens] = _summed(rows, position[tokens])
    if out.weights is not None:
        out.weights[tokens] = _summed(returned.weights, position[tokens])


def unpermute(results: Tensor, d_weights: Tensor | None, position: Tensor, dtype: torch.dtype) -> Sums:
    """`sum_pairs` into new tensors, of which the values have this dtype."""
    out = Sums.empty(position, results.shape[1], dtype, 0 if d_weights is None else position.shape[1])
    sum_pairs(results, d_weights, position, out)
    return out
