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
from moedist.experts.passes import Kept
from moedist.experts.precision import Pairs, choose_precision
from moedist.experts.saved import put_together, take_apart
from moedist.quant.encoded import Encoded, Operand, Outputs
from moedist.quant.groups import Groups, max_tiles
from moedist.recipe import Recipe
from moedist.router.routing import Routing

_recipe = Recipe._from_json


def _blank(x: Tensor, top_k: int, gate_up: Tensor, down: Tensor, recipe: Recipe) -> Kept:
    """Empty tensors, on x's device, of the shapes that the forward keeps. Its own inputs are left out."""
    experts, rows = gate_up.shape[0], x.shape[0] * top_k
    ints, floats = (functools.partial(x.new_empty, dtype=dtype) for dtype in (torch.int32, torch.float32))
    groups = Groups(ints(experts), ints(experts), ints(max_tiles(rows, experts), 3), rows)
    pairs = Pairs(groups, ints(rows), ints(x.shape[0], top_k), floats(rows))
    if recipe.preactivation_bits == 8:
        z = Operand(x.new_empty(rows, gate_up.shape[1], dtype=torch.float8_e4m3fn), floats(rows))
    else:
        z = Operand(x.new_empty(rows, gate_up.shape[1], dtype=torch.bfloat16 if recipe.quantized else x.dtype))
    if not recipe.quantized:
        return Kept(None, z, pairs, None, None)
    weights = (Encoded.empty(like.shape, x, Outputs("plain"), None, (experts,)).packed for like in (gate_up, down))
    return Kept(Encoded.empty(x.shape, x, Outputs("plain"), None).packed, z, pairs, *weights)


def _stored(kept: Kept) -> list[Tensor]:
    """With e4m3 as bytes, which all of torch can handle."""
    return [tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in take_apart(kept)[1]]


@torch.library.custom_op("moedist::experts", mutates_args=())
def experts(x: Tensor, bitmap: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, recipe: str) -> list[Tensor]:
    """y, then what is kept for the backward. `recipe` is JSON, and an unquantized one computes in x's dtype."""
    precision = choose_precision(_recipe(recipe), x.device, x.dtype)
    sources = [functools.partial(precision.encode_weight, weight, True) for weight in (gate_up, down)]
    plan = ExchangePlan(range(len(down)), weights.numel(), backward=True)
    y, kept = passes.forward(x, Routing(bitmap, weights, len(down)), sources[0], sources[1], plan, precision)
    if not _recipe(recipe).quantized:
        kept = replace(kept, tokens=None, gate_up=None, down=None)
    return [y, *_stored(kept)]


@experts.register_fake
def _(x: Tensor, bitmap: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, recipe: str) -> list[Tensor]:
    return [x.new_empty(x.shape), *_stored(_blank(x, weights.shape[1], gate_up, down, _recipe(recipe)))]


@torch.library.custom_op("moedist::experts_backward", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def experts_backward(
    dy: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    saved: Sequence[Tensor],
    top_k: int,
    recipe: str,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradients that `needs` asks for. Only an unquantized recipe reads x and the weights' values."""
    precision = choose_precision(_recipe(recipe), dy.device, dy.dtype)
    skeleton, likes = take_apart(_blank(torch.empty_like(dy, device="meta"), top_k, gate_up, down, _recipe(recipe)))
    kept = put_together(skeleton, (tensor.view(like.dtype) for tensor, like in zip(saved, likes, strict=True)))
    if x is not None:
        kept = replace(kept, tokens=x.contiguous(), gate_up=gate_up, down=down)
    plan = ExchangePlan(range(len(down)), kept.pairs.groups.rows, backward=True)
    grads = passes.backward(dy, kept, plan, precision, needs, (gate_up.dtype, down.dtype))
    return [grad for grad, needed in zip(grads, needs, strict=True) if needed and grad is not None]


@experts_backward.register_fake
def _(dy: Tensor, x: Any, gate_up: Tensor, down: Tensor, saved: Any, top_k: int, recipe: str, needs: Any) -> Any:
    d_weights = dy.new_empty(dy.shape[0], top_k, dtype=torch.float32)
    likes = (dy, d_weights, gate_up, down)
    return [like.new_empty(like.shape) for like, needed in zip(likes, needs, strict=True) if needed]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, _, weights, gate_up, down, ctx.recipe = inputs
    ctx.top_k, ctx.needs = weights.shape[1], [tensor.requires_grad for tensor in (x, weights, gate_up, down)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(None if _recipe(ctx.recipe).quantized else x, gate_up, down, *output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    x, gate_up, down, *saved = ctx.saved_tensors
    given = iter(experts_backward(grads[0], x, gate_up, down, saved, ctx.top_k, ctx.recipe, ctx.needs))
    dx, *others = (next(given) if needed else None for needed in ctx.needs)
    return dx, None, *others, None


experts.register_autograd(_backward, setup_context=_keep)
