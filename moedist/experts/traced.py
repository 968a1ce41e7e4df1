"""The experts of one rank as two custom ops, which is how `torch.compile` sees them.

The ops run passes.py unchanged. Eager calls go through function.py instead, which costs less to launch.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moedist.comm.plan import ExchangePlan
from moedist.experts import passes
from moedist.experts.flows.base import Pairs
from moedist.experts.passes import Kept, Part
from moedist.experts.precision import choose_precision
from moedist.experts.saved import put_together, take_apart
from moedist.experts.weights import Mlp
from moedist.quant.encoded import Encoded, Operand, Outputs
from moedist.quant.groups import Groups, max_tiles
from moedist.recipe import FORMATS, Recipe
from moedist.router.routing import Routing

_recipe = Recipe._from_text


def _blank(x: Tensor, top_k: int, up: Tensor, down: Tensor, recipe: Recipe, activation: str, flow: Any) -> Kept:
    """Empty tensors, on x's device, of the shapes that a forward with this flow keeps. Its own inputs are left out."""
    experts, rows = up.shape[0], x.shape[0] * top_k
    ints, floats = (functools.partial(x.new_empty, dtype=dtype) for dtype in (torch.int32, torch.float32))
    groups = Groups(ints(experts), ints(experts), ints(max_tiles(rows, experts), 3), rows)
    pairs = Pairs(groups, ints(rows), ints(x.shape[0], top_k), floats(rows))
    if recipe.preactivation_bits == 8:
        z = Operand(x.new_empty(rows, up.shape[1], dtype=torch.float8_e4m3fn), floats(rows))
    else:
        z = Operand(x.new_empty(rows, up.shape[1], dtype=flow.dtype))
    if recipe.keeps_inputs:
        return Kept([Part(None, z, pairs)], None, None, None, activation)
    tokens = Encoded.empty(x.shape, x, Outputs("plain", None, FORMATS[recipe.name][0]), None).packed
    weights = flow.blank_weight(up.shape, x), flow.blank_weight(down.shape, x)
    return Kept([Part(tokens, z, pairs)], *weights, None, activation)


def _stored(kept: Kept) -> list[Tensor]:
    """With e4m3 as bytes, which all of torch can handle."""
    return [tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in take_apart(kept)[1]]


@torch.library.custom_op("moedist::experts", mutates_args=())
def experts(
    x: Tensor, weights: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None, down_bias: Tensor | None,
    bitmap: Tensor, recipe: str, activation: str,
) -> list[Tensor]:  # fmt: skip
    """y, then what is kept for the backward. `recipe` is text, and an unquantized one computes in x's dtype."""
    precision = choose_precision(_recipe(recipe), x.device, x.dtype)
    routing, mlp = Routing(bitmap, weights, len(down)), Mlp(up, down, up_bias, down_bias).with_contiguous_biases()
    plan, flow = ExchangePlan.alone(len(down), weights.numel(), backward=True), precision.forward
    arrivals = passes.send_off(x, routing, plan, flow)
    y, kept = passes.forward(arrivals, mlp, activation, plan, precision, flow.encode_weight, x.dtype)
    if _recipe(recipe).keeps_inputs:
        kept.parts[0].tokens = kept.up = kept.down = None
    return [y, *_stored(replace(kept, down_bias=None))]


@experts.register_fake
def _(x: Tensor, weights: Tensor, up: Tensor, down: Tensor, *others: Any) -> list[Tensor]:
    *_, recipe, activation = others
    flow = choose_precision(_recipe(recipe), x.device, x.dtype).forward
    return [x.new_empty(x.shape), *_stored(_blank(x, weights.shape[1], up, down, _recipe(recipe), activation, flow))]


@torch.library.custom_op("moedist::experts_backward", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def experts_backward(
    dy: Tensor, x: Tensor | None, weights: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None,
    down_bias: Tensor | None, saved: Sequence[Tensor], recipe: str, activation: str, needs: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """The gradients that `needs` asks for. Only a recipe that keeps its inputs reads x and the matrices' values."""
    precision, mlp = choose_precision(_recipe(recipe), dy.device, dy.dtype), Mlp(up, down, up_bias, down_bias)
    like = torch.empty_like(dy, device="meta")
    skeleton, likes = take_apart(
        _blank(like, weights.shape[1], up, down, _recipe(recipe), activation, precision.forward)
    )
    kept = put_together(skeleton, (tensor.view(like.dtype) for tensor, like in zip(saved, likes, strict=True)))
    kept.down_bias = mlp.with_contiguous_biases().down_bias
    if x is not None:
        kept.parts[0].tokens, kept.up, kept.down = precision.forward.encode_tokens(x), up, down
    plan = ExchangePlan.alone(len(down), weights.numel(), backward=True)
    grads = passes.backward(dy, kept, plan, precision, passes.Wanted.of([dy, weights, *mlp], needs), 1.0)
    return [grad for grad, needed in zip(grads, needs, strict=True) if needed and grad is not None]


@experts_backward.register_fake
def _(dy: Tensor, x: Tensor | None, *others: Any) -> list[Tensor]:
    likes, needs = (dy, *others[:5]), others[-1]
    return [like.new_empty(like.shape) for like, needed in zip(likes, needs, strict=True) if needed]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, *others, _, ctx.recipe, ctx.activation = inputs
    ctx.needs = [tensor is not None and tensor.requires_grad for tensor in (x, *others)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if _recipe(ctx.recipe).keeps_inputs else None, *others, *output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    tensors, count = ctx.saved_tensors, len(ctx.needs)
    given = iter(experts_backward(grads[0], *tensors[:count], tensors[count:], ctx.recipe, ctx.activation, ctx.needs))
    return *(next(given) if needed else None for needed in ctx.needs), None, None, None


experts.register_autograd(_backward, setup_context=_keep)
