"""The forward and the backward of dispatch, experts and combine, as plain functions.

Temporaries are many times the size of x, so each is dropped as soon as its last reader has been launched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moedist.comm.exchange import combine, dispatch
from moedist.comm.permute import sum_pairs
from moedist.comm.plan import ExchangePlan
from moedist.experts.activation import narrow
from moedist.experts.precision import Pairs
from moedist.gemm.grouped import multiply_rows, sum_outer_products
from moedist.quant.encoded import Operand
from moedist.quant.groups import make_groups
from moedist.router.order import order_pairs
from moedist.router.routing import Routing

# Gives a weight's forward operand, and what the backward keeps of it: rows, or the transposed operand itself.
WeightSource = Callable[[], tuple[Operand, Any]]


@dataclass
class Kept:
    """All that the backward needs. It sets fields to None as it goes, to free them."""

    tokens: Any
    z: Any
    pairs: Pairs
    gate_up: Any
    down: Any


def forward(
    x: Tensor, routing: Routing, gate_up: WeightSource, down: WeightSource, plan: ExchangePlan, precision: Any
) -> tuple[Tensor, Kept]:
    tokens = precision.encode_tokens(x)
    tokens, (bitmap, weights) = dispatch(plan, tokens, routing.bitmap.contiguous(), routing.weights.contiguous())
    pairs = _pairs(Routing(bitmap, weights, routing.num_experts), plan)
    groups = pairs.groups

    weight, kept_gate_up = gate_up()
    z = multiply_rows(precision.gather(tokens, pairs), weight, groups, precision.dtype)
    del weight
    h = precision.activate(z, pairs)
    kept_z = narrow(z, groups) if precision.narrow and plan.backward else Operand(z)
    del z
    weight, kept_down = down()
    out = multiply_rows(h, weight, groups, precision.dtype, pairs.weights)
    del h, weight

    (y,) = combine(plan, [_sum_per_row(out, pairs, plan, x.dtype)], [x.dtype])
    return y, Kept(tokens, kept_z, pairs, kept_gate_up, kept_down)


def backward(
    dy: Tensor, kept: Kept, plan: ExchangePlan, precision: Any, needs: Sequence[bool], dtypes: Sequence[torch.dtype]
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the routing weights, gate_up and down, where `needs` asks. `dtypes` are the last two's."""
    pairs, groups = kept.pairs, kept.pairs.groups
    mean = 1 / plan.ranks  # expert gradients are those of the mean of the ranks' losses
    dx = d_weights = d_gate_up = d_down = None

    d_tokens, _ = dispatch(plan, precision.encode_tokens(dy, gradient=True))
    d_out = precision.gather(d_tokens, pairs)
    dh = multiply_rows(d_out, _transposed(kept.down, precision), groups, precision.dtype)
    h, dz, dz_operand, dz_factor, dw = precision.activate_backward(kept.z, dh, pairs)
    del dh
    kept.z = kept.down = None

    if needs[0] or needs[1] or plan.group is not None:  # a peer may need its rows back even if we do not
        dx = multiply_rows(dz_operand, _transposed(kept.gate_up, precision), groups, precision.dtype, dz_factor)
        dx = _sum_per_row(dx, pairs, plan, dy.dtype)
        dx, d_weights = combine(plan, [dx, _per_slot(dw, pairs)], [dy.dtype, torch.float32])
    dz_operand = kept.gate_up = None

    if needs[3]:
        d_out, h = precision.outer_sides(d_tokens, h, pairs, d_out)
        d_down = sum_outer_products(d_out, h, groups, dtypes[1], mean)
    del d_tokens, d_out, h
    if needs[2]:
        x_side, dz = precision.outer_sides(kept.tokens, dz, pairs)
        d_gate_up = sum_outer_products(dz, x_side, groups, dtypes[0], mean)
    return dx, d_weights, d_gate_up, d_down


def _pairs(routing: Routing, plan: ExchangePlan) -> Pairs:
    order = order_pairs(routing, plan.experts, plan.pairs)
    assert order.weights is not None
    return Pairs(make_groups(order.ends, plan.pairs), order.source, order.position, order.weights)


def _transposed(kept: Any, precision: Any) -> Operand:
    return kept if isinstance(kept, Operand) else precision.transposed_weight(kept)


def _sum_per_row(values: Tensor, pairs: Pairs, plan: ExchangePlan, result: torch.dtype) -> Tensor:
    """Sum each row's pairs: for the wire in their own dtype, or on one rank straight into the result's."""
    return sum_pairs(values, pairs.position, result if plan.group is None else values.dtype)


def _per_slot(values: Tensor, pairs: Pairs) -> Tensor:
    """One value per pair [P] as [rows, k], zero in the slots of other ranks' experts."""
    return sum_pairs(values[:, None], pairs.position.view(-1, 1), values.dtype).view_as(pairs.position)
