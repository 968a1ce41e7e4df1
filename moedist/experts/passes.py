"""The experts' forward and backward, in the one order that serves every backend, weight source and transport.

Temporaries are many times the size of x, so each is dropped as soon as its last reader has been launched. That is what
the calls of `pop` are for. The lists have one entry for each chunk of the exchange, and by default there is one chunk.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from moedist.comm.transport import Arrival, Transport
from moedist.comm.wire import Rows
from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import Input, SavedChunk
from moedist.experts.sources import SavedWeight, WeightSource
from moedist.experts.wgrad import summed, weight_gradients
from moedist.gemm.permute import per_slot
from moedist.runtime.stage import stage


@dataclass(frozen=True)
class ExpertWeights(Generic[Rows, Input]):
    """The two matrices of this rank's experts, and their contiguous biases."""

    up: WeightSource[Rows, Input]
    down: WeightSource[Rows, Input]
    up_bias: Tensor | None
    down_bias: Tensor | None

    @staticmethod
    def of(
        up: WeightSource[Any, Any], down: WeightSource[Any, Any], *biases: Tensor | None
    ) -> "ExpertWeights[Any, Any]":
        return ExpertWeights(up, down, *(None if bias is None else bias.contiguous() for bias in biases))


@dataclass(frozen=True)
class Saved(Generic[Rows, Input]):
    """All that the backward needs of the forward. The backward empties it as it goes."""

    chunks: list[SavedChunk[Rows]]
    up: SavedWeight[Rows, Input]
    down: SavedWeight[Rows, Input]
    down_bias: Tensor | None


class GradientDtypes(NamedTuple):
    """The dtype of each gradient that is needed, and None for the others. `weights` are the routing's."""

    x: torch.dtype | None
    weights: torch.dtype | None
    up: torch.dtype | None
    down: torch.dtype | None
    up_bias: torch.dtype | None
    down_bias: torch.dtype | None


def experts_forward(
    backend: Backend[Rows, Input], transport: Transport, arrivals: Iterable[Arrival[Rows]],
    weights: ExpertWeights[Rows, Input], dtype: torch.dtype,
) -> tuple[Tensor, Saved[Rows, Input] | None]:  # fmt: skip
    """y in `dtype`, from the tokens that `transport.dispatch` has sent, and the saved values if there is a backward."""
    weight, saved_up = weights.up.forward_operand(backend, transport.backward)
    hidden, chunks = [], []
    for arrival in arrivals:
        h, chunk = backend.up_forward(arrival, weight, weights.up_bias, transport.experts, transport.backward)
        hidden.append(h)
        chunks.append(chunk)
    del weight, h

    weight, saved_down = weights.down.forward_operand(backend, transport.backward)
    returns = transport.combine(dtype)
    for chunk in chunks:
        out = backend.down_forward(hidden.pop(0), weight, weights.down_bias, chunk.pairs)
        returns.send(returns.unpermute(out, chunk.pairs.position))
    del weight, out

    (y,) = returns.wait()
    return y, Saved(chunks, saved_up, saved_down, weights.down_bias) if transport.backward else None


def experts_backward(
    backend: Backend[Rows, Input], transport: Transport, dy: Tensor, saved: Saved[Rows, Input],
    dtypes: GradientDtypes, mean: float,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients, in the order of `dtypes`. Those of the experts' parameters are multiplied by `mean`."""
    arrivals = transport.dispatch_gradients(backend.quantize_tokens(dy, gradient=True))

    weight = saved.down.dgrad_operand(backend)
    options = saved.down_bias, dtypes.up_bias is not None, mean
    chunks = [backend.down_dgrad(rows, weight, saved.chunks.pop(0), *options) for rows in arrivals]
    d_up_bias = summed([chunk.d_up_bias for chunk in chunks], dtypes.up_bias)
    d_down_bias = summed([chunk.d_down_bias for chunk in chunks], dtypes.down_bias)
    dgrads = [chunk.up_dgrad for chunk in chunks]
    up = saved.up, [chunk.up_wgrad for chunk in chunks], dtypes.up
    down = saved.down, [chunk.down_wgrad for chunk in chunks], dtypes.down
    del weight, arrivals, chunks

    returns = None
    if dtypes.x or dtypes.weights or transport.communicates:  # a peer may need its rows back even if we do not
        weight, returns = saved.up.dgrad_operand(backend), transport.combine(dy.dtype)
        for position, d_weights in [(each.pairs.position, each.d_weights) for each in dgrads]:
            dx = returns.unpermute(backend.up_dgrad(dgrads.pop(0), weight), position)
            returns.send(dx, per_slot(d_weights, position))
            del dx
        del weight
    del dgrads
    saved.up.free()

    d_down, d_up = weight_gradients(backend, transport.experts, mean, down, up)
    return [*(returns.wait() if returns else (None, None)), d_up, d_down, d_up_bias, d_down_bias]


# On one rank nothing is sent between the steps, so a whole pass is one stage.
local_forward = stage("experts forward")(experts_forward)
local_backward = stage("experts backward", random=True)(experts_backward)
