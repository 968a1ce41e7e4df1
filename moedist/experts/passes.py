"""The forward and the backward of dispatch, experts and combine, as plain functions.

Temporaries are many times the size of x, so each is dropped as soon as its last reader has been launched.
On one rank, and by default on several, there is one chunk.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moedist.comm.exchange import Arrivals, Combine, dispatch, dispatch_routed
from moedist.comm.permute import per_slot, sum_pairs
from moedist.comm.plan import ExchangePlan
from moedist.experts.activation import narrow
from moedist.experts.flows.base import Flow, Pairs, Transposed
from moedist.experts.gradients import Piece, bias_gradients, weight_gradients
from moedist.experts.precision import Precision
from moedist.experts.unfused import Activation, activate, activate_backward
from moedist.experts.weights import Mlp
from moedist.labels import traced_as
from moedist.quant.encoded import Operand
from moedist.router.routing import Routing

# Gives a weight's forward operand, and what the backward keeps of it: rows, or its `Transposed` operand.
WeightEncoder = Callable[[Tensor, bool], tuple[Any, Any]]


class Wanted(NamedTuple):
    """The dtype of each gradient that is needed: of x, of the routing weights, and of an `Mlp`. None for the others."""

    x: torch.dtype | None
    weights: torch.dtype | None
    up: torch.dtype | None
    down: torch.dtype | None
    up_bias: torch.dtype | None
    down_bias: torch.dtype | None

    @classmethod
    def of(cls, inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> Self:
        pairs = zip(inputs, needs, strict=False)
        return cls._make(tensor.dtype if needed and tensor is not None else None for tensor, needed in pairs)


@dataclass
class Part:
    """What the backward needs of one chunk. Only one of several has its `routing`."""

    tokens: Any
    z: Any
    pairs: Pairs
    routing: Routing | None = None


@dataclass
class Kept:
    """All that the backward needs. It sets fields to None as it goes, to free them."""

    parts: list[Part]
    up: Any
    down: Any
    down_bias: Tensor | None
    activation: Activation


def send_off(x: Tensor, routing: Routing, plan: ExchangePlan, flow: Flow) -> Arrivals:
    """The start of the forward. Whatever is launched before the rest of it runs while the tokens travel."""
    return dispatch_routed(plan, flow.encode_tokens(x), routing)


def forward(
    arrivals: Arrivals, mlp: Mlp, activation: Activation, plan: ExchangePlan, precision: Precision,
    encode: WeightEncoder, dtype: torch.dtype,
) -> tuple[Tensor, Kept]:  # fmt: skip
    """y in `dtype`, from what `send_off` gave."""
    flow, parts, hidden = precision.forward, [], []
    weight, kept_up = encode(mlp.up, plan.backward)
    for chunk, (tokens, routing) in zip(plan.chunks, arrivals, strict=True):
        pairs = Pairs.of(routing, plan.experts, chunk.pairs)
        z = _up(flow, tokens, weight, pairs, mlp.up_bias)
        hidden.append(activate(flow, z, pairs, activation))
        z = narrow(z, pairs.groups) if precision.narrow and plan.backward else Operand(z)
        parts.append(Part(tokens, z, pairs, routing if len(plan.chunks) > 1 else None))
    del weight

    weight, kept_down = encode(mlp.down, plan.backward)
    outputs = Combine(plan, dtype)
    for part in parts:
        out = _down(flow, hidden.pop(0), weight, part.pairs, mlp.down_bias)
        outputs.send(_sum_per_row(out, part.pairs, plan, dtype))
    del weight, out
    return outputs.wait()[0], Kept(parts, kept_up, kept_down, mlp.down_bias, activation)


def backward(
    dy: Tensor, kept: Kept, plan: ExchangePlan, precision: Precision, wanted: Wanted, mean: float
) -> tuple[Tensor | None, ...]:
    """The gradients that are `wanted`, in its order. Those of the experts are multiplied by `mean`."""
    flow, dx, d_weights = precision.backward, None, None
    arrivals = dispatch(plan, flow.encode_tokens(dy, gradient=True))

    weight = _transposed(kept.down, flow)
    pieces = [
        _through_down(flow, d_tokens, weight, part, kept.activation)
        for part, (d_tokens, _) in zip(kept.parts, arrivals, strict=True)
    ]
    weight = kept.down = None
    d_up_bias, d_down_bias = bias_gradients(flow, pieces, kept.down_bias, wanted.up_bias, mean)

    returned = None
    if wanted.x or wanted.weights or plan.group is not None:  # a peer may need its rows back even if we do not
        weight, returned = _transposed(kept.up, flow), Combine(plan, dy.dtype)
        for piece in pieces:
            returned.send(*_through_up(flow, piece, weight, plan, dy.dtype))
    weight = kept.up = None

    d_up, d_down = weight_gradients(flow, pieces, plan, wanted.up, wanted.down, mean)
    if returned is not None:
        dx, d_weights = returned.wait()
    return dx, d_weights, d_up, d_down, d_up_bias, d_down_bias


@traced_as("up GEMM")
def _up(flow: Flow, tokens: Any, weight: Any, pairs: Pairs, bias: Tensor | None) -> Any:
    return flow.multiply(flow.gather(tokens, pairs), weight, pairs.groups, None, bias)


@traced_as("down GEMM")
def _down(flow: Flow, h: Any, weight: Any, pairs: Pairs, bias: Tensor | None) -> Tensor:
    return flow.multiply(h, weight, pairs.groups, pairs.weights, bias)


@traced_as("down GEMM's input gradient")
def _through_down(flow: Flow, d_tokens: Any, weight: Any, part: Part, activation: Activation) -> Piece:
    d_out = flow.gather(d_tokens, part.pairs, gradient=True)
    dh = flow.multiply(d_out, weight, part.pairs.groups)
    z, part.z = part.z, None
    hidden = activate_backward(flow, z, dh, part.pairs, activation)
    return Piece(part.routing, part.pairs, part.tokens, d_tokens, d_out, *hidden)


@traced_as("up GEMM's input gradient")
def _through_up(flow: Flow, piece: Piece, weight: Any, plan: ExchangePlan, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The gradients of each received row, and of its routing weights."""
    dx = flow.multiply(piece.dz_operand, weight, piece.pairs.groups, piece.dz_factor)
    piece.dz_operand = None
    return _sum_per_row(dx, piece.pairs, plan, dtype), per_slot(piece.d_weights, piece.pairs.position)


def _transposed(kept: Any, flow: Flow) -> Any:
    return kept.operand if isinstance(kept, Transposed) else flow.transposed_weight(kept)


def _sum_per_row(values: Tensor, pairs: Pairs, plan: ExchangePlan, result: torch.dtype) -> Tensor:
    """Sum each row's pairs: for the wire in their own dtype, or on one rank straight into the result's."""
    return sum_pairs(values, pairs.position, result if plan.group is None else values.dtype)
