"""Dispatch, experts and combine as one autograd function, because the bytes between them are not differentiable."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moedist.comm.exchange import combine, dispatch
from moedist.comm.permute import sum_pairs
from moedist.comm.plan import ExchangePlan, plan_exchange
from moedist.experts.precision import Pairs, choose_precision
from moedist.experts.saved import restore, save
from moedist.gemm.grouped import multiply_rows, sum_outer_products
from moedist.quant.groups import make_groups
from moedist.recipe import Recipe
from moedist.router.order import order_pairs
from moedist.router.routing import Routing


def _pairs(routing: Routing, plan: ExchangePlan) -> Pairs:
    order = order_pairs(routing, plan.experts, plan.pairs)
    assert order.weights is not None
    return Pairs(make_groups(order.ends, plan.pairs), order.source, order.position, order.weights)


def _sum_per_row(values: Tensor, pairs: Pairs, plan: ExchangePlan, result: torch.dtype) -> Tensor:
    """Sum each row's pairs: for the wire in their own dtype, or on one rank straight into the result's."""
    return sum_pairs(values, pairs.position, result if plan.group is None else values.dtype)


def _per_slot(values: Tensor, pairs: Pairs) -> Tensor:
    """One value per pair [P] as [rows, k], zero in the slots of other ranks' experts."""
    return sum_pairs(values[:, None], pairs.position.view(-1, 1), values.dtype).view_as(pairs.position)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        routing: Routing,
        plan: ExchangePlan,
        precision: Any,
        training: bool,
    ) -> Tensor:
        tokens, (bitmap, weights) = dispatch(plan, precision.encode_tokens(x), routing.bitmap, weights.contiguous())
        pairs = _pairs(Routing(bitmap, weights, routing.num_experts), plan)

        operand, kept_gate_up = precision.encode_weight(gate_up, training)
        z = multiply_rows(precision.gather(tokens, pairs), operand, pairs.groups, precision.dtype)
        operand, kept_down = precision.encode_weight(down, training)
        out = multiply_rows(precision.activate(z, pairs), operand, pairs.groups, precision.dtype, pairs.weights)
        del operand

        save(ctx, tokens, z, pairs, plan, kept_gate_up, kept_down)
        ctx.precision, ctx.dtypes = precision, (x.dtype, gate_up.dtype, down.dtype)
        return combine(plan, [_sum_per_row(out, pairs, plan, x.dtype)], [x.dtype])[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tokens, z, pairs, plan, gate_up, down = restore(ctx)
        precision, groups, (x_dtype, gate_up_dtype, down_dtype) = ctx.precision, pairs.groups, ctx.dtypes
        needs_x, needs_weights, needs_gate_up, needs_down = ctx.needs_input_grad[:4]
        dx = d_weights = d_gate_up = d_down = None
        mean = 1 / plan.ranks  # expert gradients are those of the mean of the ranks' losses

        d_tokens, _ = dispatch(plan, precision.encode_tokens(dy, gradient=True))
        d_out = precision.gather(d_tokens, pairs)
        dh = multiply_rows(d_out, precision.transposed_weight(down), groups, precision.dtype)
        hidden = precision.activate_backward(z, dh, pairs)
        del dh
        if needs_down:
            left, right = precision.outer_sides(d_tokens, hidden.h, pairs, d_out)
            d_down = sum_outer_products(left, right, groups, down_dtype, mean)
            del left, right
        del d_out

        if needs_x or needs_weights or plan.group is not None:  # a peer may need its rows back even if we do not
            dx = multiply_rows(
                hidden.dz_operand, precision.transposed_weight(gate_up), groups, precision.dtype, hidden.dz_factor
            )
            partials = [_sum_per_row(dx, pairs, plan, x_dtype), _per_slot(hidden.d_weights, pairs)]
            dx, d_weights = combine(plan, partials, [x_dtype, torch.float32])
        if needs_gate_up:
            right, left = precision.outer_sides(tokens, hidden.dz, pairs)
            d_gate_up = sum_outer_products(left, right, groups, gate_up_dtype, mean)
        return dx, d_weights, d_gate_up, d_down, None, None, None, None


def run_experts(
    x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, recipe: Recipe, group: dist.ProcessGroup | None
) -> Tensor:
    """y [T, H] for the tokens x [T, H]. `gate_up` and `down` are this rank's; all ranks of `group` must call."""
    precision = choose_precision(recipe, x)
    plan = plan_exchange(routing, group)
    return _Experts.apply(x, routing.weights, gate_up, down, routing, plan, precision, torch.is_grad_enabled())
