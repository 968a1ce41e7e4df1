"""Dispatch, experts and combine as one autograd function, because the bytes between them are not differentiable."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moedist.comm.plan import plan_exchange
from moedist.experts import passes
from moedist.experts.inputs import Beside
from moedist.experts.precision import choose_precision
from moedist.experts.saved import put_together, take_apart
from moedist.experts.state import ExpertState
from moedist.experts.weights import Mlp, Weights
from moedist.recipe import Recipe
from moedist.router.routing import Routing


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *others: Any) -> Tensor:
        """The routing's `weights` and an `Mlp`'s tensors are given one by one, so that autograd sees them."""
        *mlp, (arrivals, activation, plan, precision, cache, watched, ctx.mean) = others
        encode = precision.forward.encode_weight if cache is None else partial(cache.encode_weight, precision)
        local = Mlp(*mlp).with_contiguous_biases()
        y, kept = passes.forward(arrivals, local, activation, plan, precision, encode, x.dtype)
        if plan.backward:
            ctx.skeleton, tensors = take_apart((kept, plan))
            ctx.save_for_backward(*tensors)
            ctx.precision, ctx.wanted = precision, passes.Wanted.of([x, weights, *mlp], ctx.needs_input_grad)
            ctx.versions = [(parameter, parameter._version) for parameter in watched]
            ctx.up_shape = local.up.shape
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if any(parameter._version != version for parameter, version in ctx.versions):
            raise RuntimeError("an expert weight was modified by an inplace operation between forward and backward")
        kept, plan = put_together(ctx.skeleton, ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # so that the backward can free each one early, unless the graph is retained
        dx, d_weights, d_up, *others = passes.backward(dy, kept, plan, ctx.precision, ctx.wanted, ctx.mean)
        return dx, d_weights, None if d_up is None else d_up.view(ctx.up_shape), *others, None


def run_experts(
    x: Tensor, routing: Routing, mlp: Mlp, state: ExpertState, dtype: torch.dtype, beside: Beside | None
) -> Tensor:
    """y [T, H] for the tokens x [T, H]. `dtype` is what an unquantized recipe computes in. All ranks must call."""
    config, cache = state.config, state.weight_cache
    recipe, activation = cast(Recipe, config.recipe), state.unfused or config.activation
    precision, weights = choose_precision(recipe, x.device, dtype), Weights.of(mlp, state.storage, state.reduction)
    inputs = [x, routing.weights, *weights.local]
    backward = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    terms = {"recipe": vars(recipe), "hidden_size": x.shape[1], "the activations' dtype": precision.forward.dtype}
    plan = plan_exchange(routing, weights.group, config.exchange, terms, backward)
    if plan.backward and not backward:  # a peer's backward needs this rank's experts, so y must lead to them
        inputs[1] = routing.weights.detach().requires_grad_()
    if cache is not None:
        cache.expect(weights)
    with torch.no_grad():
        arrivals = passes.send_off(x, routing, plan, precision.forward)
    more = None if beside is None else beside(x)
    # The backward reads some parameters themselves, and autograd does not see changes made through a DTensor.
    read = [mlp.down_bias, mlp.up, mlp.down] if recipe.keeps_inputs else [mlp.down_bias]
    watched = [parameter for parameter in read if parameter is not None and weights.group is not None]
    y = _Experts.apply(*inputs, (arrivals, activation, plan, precision, cache, watched, 1 / weights.ranks))
    return y if more is None else y + more
