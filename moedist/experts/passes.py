"""The forward and the backward of dispatch, experts and combine, as plain functions.

Temporaries are many times the size of x, so each is dropped as soon as its last reader has been launched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moedist.comm.exchange import combine, dispatch
from moedist.comm.permute import sum_pairs
from moedist.comm.plan import ExchangePlan
from moedist.experts.activation import narrow
from moedist.experts.bias import bias_backward
from moedist.experts.flows.base import Flow, Pairs, Transposed
from moedist.experts.precision import Precision
from moedist.experts.weights import Mlp
from moedist.quant.encoded import Operand
from moedist.quant.groups import make_groups
from moedist.router.order import order_pairs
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
class Kept:
    """All that the backward needs. It sets fields to None as it goes, to free them."""

    tokens: Any
    z: Any
    pairs: Pairs
    up: Any
    down: Any
    down_bias: Tensor | None
    activation: str


def forward(
    x: Tensor,
    routing: Routing,
    mlp: Mlp,
    activation: str,
    plan: ExchangePlan,
    precision: Precision,
    encode: WeightEncoder,
) -> tuple[Tensor, Kept]:
    flow = precision.forward
    tokens = flow.encode_tokens(x)
    tokens, (bitmap, weights) = dispatch(plan, tokens, routing.bitmap.contiguous(), routing.weights.contiguous())
    pairs = _pairs(Routing(bitmap, weights, routing.num_experts), plan)
    groups = pairs.groups

    weight, kept_up = encode(mlp.up, plan.backward)
    z = flow.multiply(flow.gather(tokens, pairs), weight, groups, None, mlp.up_bias)
    del weight
    h = flow.activate(z, pairs, activation)
    kept_z = narrow(z, groups) if precision.narrow and plan.backward else Operand(z)
    del z
    weight, kept_down = encode(mlp.down, plan.backward)
    out = flow.multiply(h, weight, groups, pairs.weights, mlp.down_bias)
    del h, weight

    (y,) = combine(plan, [_sum_per_row(out, pairs, plan, x.dtype)], [x.dtype])
    return y, Kept(tokens, kept_z, pairs, kept_up, kept_down, mlp.down_bias, activation)


def backward(
    dy: Tensor, kept: Kept, plan: ExchangePlan, precision: Precision, wanted: Wanted
) -> tuple[Tensor | None, ...]:
    """The gradients that are `wanted`, in its order."""
    flow, pairs, groups = precision.backward, kept.pairs, kept.pairs.groups
    mean = 1 / plan.ranks  # expert gradients are those of the mean of the ranks' losses
    dx = d_weights = d_up = d_down = d_up_bias = d_down_bias = None

    d_tokens, _ = dispatch(plan, flow.encode_tokens(dy, gradient=True))
    d_out = flow.gather(d_tokens, pairs, gradient=True)
    dh = flow.multiply(d_out, _transposed(kept.down, flow), groups)
    h, dz, dz_operand, dz_factor, dw = flow.activate_backward(kept.z, dh, pairs, kept.activation)
    del dh
    kept.z = kept.down = None
    if kept.down_bias is not None:  # even if it is frozen, it has a part in dw
        d_down_bias = bias_backward(flow.decoded(d_out), groups, pairs.weights, mean, kept.down_bias, dw)
        d_down_bias = d_down_bias.to(kept.down_bias.dtype)
    if wanted.up_bias:
        d_up_bias = bias_backward(flow.decoded(dz_operand), groups, dz_factor, mean, None, None).to(wanted.up_bias)

    if wanted.x or wanted.weights or plan.group is not None:  # a peer may need its rows back even if we do not
        dx = flow.multiply(dz_operand, _transposed(kept.up, flow), groups, dz_factor)
        dx = _sum_per_row(dx, pairs, plan, dy.dtype)
        dx, d_weights = combine(plan, [dx, _per_slot(dw, pairs)], [dy.dtype, torch.float32])
    dz_operand = kept.up = None

    if wanted.down:
        d_out, h = flow.outer_sides(d_tokens, h, pairs, d_out)
        d_down = flow.sum_outer(d_out, h, groups, wanted.down, mean)
    del d_tokens, d_out, h
    if wanted.up:
        x_side, dz = flow.outer_sides(kept.tokens, dz, pairs)
        d_up = flow.sum_outer(dz, x_side, groups, wanted.up, mean)
    return dx, d_weights, d_up, d_down, d_up_bias, d_down_bias


def _pairs(routing: Routing, plan: ExchangePlan) -> Pairs:
    order = order_pairs(routing, plan.experts, plan.pairs)
    assert order.weights is not None
    return Pairs(make_groups(order.ends, plan.pairs), order.source, order.position, order.weights)


def _transposed(kept: Any, flow: Flow) -> Any:
    return kept.operand if isinstance(kept, Transposed) else flow.transposed_weight(kept)


def _sum_per_row(values: Tensor, pairs: Pairs, plan: ExchangePlan, result: torch.dtype) -> Tensor:
    """Sum each row's pairs: for the wire in their own dtype, or on one rank straight into the result's."""
    return sum_pairs(values, pairs.position, result if plan.group is None else values.dtype)


def _per_slot(values: Tensor, pairs: Pairs) -> Tensor:
    """One value per pair [P] as [rows, k], zero in the slots of other ranks' experts."""
    return sum_pairs(values[:, None], pairs.position.view(-1, 1), values.dtype).view_as(pairs.position)
