"""Dispatch, experts and combine as one autograd function, because the bytes between them are not differentiable."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moedist.comm.plan import plan_exchange
from moedist.experts import passes
from moedist.experts.precision import choose_precision
from moedist.experts.reuse import WeightCache
from moedist.experts.saved import put_together, take_apart
from moedist.recipe import Recipe
from moedist.router.routing import Routing


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, rest: tuple[Any, ...]) -> Tensor:
        """`weights` are the routing's, given by themselves so that autograd sees them."""
        routing, plan, precision, cache, keep = rest
        encode = precision.encode_weight if cache is None else partial(cache.encode_weight, precision)
        y, kept = passes.forward(
            x, routing, partial(encode, gate_up, keep), partial(encode, down, keep), plan, precision
        )
        if keep:
            ctx.skeleton, tensors = take_apart((kept, plan))
            ctx.save_for_backward(*tensors)
            ctx.precision, ctx.dtypes = precision, (gate_up.dtype, down.dtype)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, plan = put_together(ctx.skeleton, ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # so that the backward can free each one early, unless the graph is retained
        return *passes.backward(dy, kept, plan, ctx.precision, ctx.needs_input_grad, ctx.dtypes), None


def run_experts(
    x: Tensor,
    routing: Routing,
    gate_up: Tensor,
    down: Tensor,
    recipe: Recipe,
    dtype: torch.dtype,
    group: dist.ProcessGroup | None,
    cache: WeightCache | None,
) -> Tensor:
    """y [T, H] for the tokens x [T, H]. `gate_up` and `down` are this rank's; all ranks of `group` must call.

    `dtype` is what an unquantized recipe computes in.
    """
    precision = choose_precision(recipe, x.device, dtype)
    rest = routing, plan_exchange(routing, group), precision, cache, torch.is_grad_enabled()
    return _Experts.apply(x, routing.weights, gate_up, down, rest)
