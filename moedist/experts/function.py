"""Dispatch, experts and combine as one autograd function, because the bytes between them are not differentiable.

Eager and compiled calls both go through it. In a compiled one, the stages that it calls are custom ops.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.comm.all_to_all import AllToAll
from moedist.comm.transport import Arrival, Local, Transport
from moedist.comm.wire import Rows
from moedist.experts import passes
from moedist.experts.backends.base import Backend
from moedist.experts.backends.choice import choose_backend
from moedist.experts.backends.values import Input
from moedist.experts.inputs import SharedFunction
from moedist.experts.passes import ExpertWeights, GradientDtypes
from moedist.experts.sources import Master
from moedist.experts.state import ExpertState
from moedist.experts.weights import Mlp, RankShare
from moedist.recipe import Recipe
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.first_order import first_order
from moedist.runtime.nested import flatten, unflatten
from moedist.runtime.precision import compute_dtype, without_autocast
from moedist.runtime.stage import in_graph


@dataclass(frozen=True)
class _Call(Generic[Rows, Input]):
    """The arguments of `_Experts` that autograd need not see.

    mean: the factor on the parameters' gradients, which makes their sum over the ranks a mean.
    watched: sharded parameters that the backward reads. Autograd does not see a change made through a DTensor.
    """

    backend: Backend[Rows, Input]
    transport: Transport
    arrivals: Iterable[Arrival[Rows]]
    weights: ExpertWeights[Rows, Input]
    mean: float = 1.0
    watched: Sequence[Tensor] = ()


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call[Any, Any], x: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor]:
        """`others` are the routing's weights and an `Mlp`'s tensors. The empty second result is for `first_order`."""
        forward = passes.experts_forward if call.transport.communicates else passes.local_forward
        with without_autocast(x.device):
            y, saved = forward(call.backend, call.transport, call.arrivals, call.weights, x.dtype)
        link = y.new_empty(0)
        if saved is not None:
            ctx.skeleton, tensors = flatten((call.transport, saved))
            ctx.save_for_backward(*tensors, link)
            needs = zip((x, *others), ctx.needs_input_grad[1:], strict=True)
            ctx.dtypes = GradientDtypes(*(each.dtype if need and each is not None else None for each, need in needs))
            ctx.backend, ctx.mean = call.backend.for_backward, call.mean
            ctx.up_shape = None if others[1] is None else others[1].shape  # interleaved halves have one more axis
            ctx.versions = [(parameter, compat.version_of(parameter)) for parameter in call.watched]
        return y, link

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: list[Tensor], dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if any(compat.version_of(parameter) != version for parameter, version in ctx.versions):
            raise RuntimeError("an expert weight was modified by an inplace operation between forward and backward")
        transport, saved = unflatten(ctx.skeleton, tensors)
        tensors.clear()
        ctx.maybe_clear_saved_tensors()  # so that the backward can free each one early, unless the graph is retained
        backward = passes.experts_backward if transport.communicates else passes.local_backward
        with without_autocast(dy.device):
            dx, d_weights, d_up, *others = backward(ctx.backend, transport, dy, saved, ctx.dtypes, ctx.mean)
        return None, dx, d_weights, None if d_up is None else d_up.view(ctx.up_shape), *others


def apply_eager(
    module: nn.Module, state: ExpertState, mlp: Mlp, x: Tensor, routing: Routing, shared: SharedFunction | None
) -> Tensor:
    """Σ w · expert(x) + shared(x), for checked tokens x [T, H] and the module's parameters as they are stored.

    With sharded experts, all ranks must call it.
    """
    state.for_recomputation().check(module)
    config, recipe = state.config, cast(Recipe, state.config.recipe)
    backend = choose_backend(recipe, state.unfused or config.activation, x.device, _dtype(recipe, x))
    share = RankShare.of(mlp, state.storage, state.reduction)
    inputs = [x, routing.weights, *share.local]
    backward = _needs_backward(inputs)
    if share.group is None or share.group.size() == 1:
        transport: Transport = Local.of(routing, backward)
    else:
        terms = {"recipe": vars(recipe), "hidden_size": x.shape[1], "the activations' dtype": backend.dtype}
        transport = AllToAll.planned(routing, share.group, config.exchange, terms, backward)
    if transport.backward and not backward:  # a peer's backward needs this rank's experts, so y must lead to them
        inputs[1] = routing.weights.detach().requires_grad_()

    arrivals = _send(backend, transport, x, routing)
    more = None if shared is None else shared(x)  # launched while the tokens travel
    if state.weight_cache is None:
        weights = ExpertWeights.of(Master(share.local.up), Master(share.local.down), *share.local[2:])
    else:
        weights = ExpertWeights.of(*state.weight_cache.sources(share, backend, transport.backward), *share.local[2:])
    read = [mlp.down_bias, mlp.up, mlp.down] if recipe.keeps_inputs else [mlp.down_bias]
    watched = [parameter for parameter in read if isinstance(parameter, DTensor)]
    y = _Experts.apply(_Call(backend, transport, arrivals, weights, 1 / share.ranks, watched), *inputs)[0]
    return y if more is None else y + more


_apply_outside_graph = compat.outside_graph(apply_eager)


def apply_compiled(
    module: nn.Module, state: ExpertState, mlp: Mlp, x: Tensor, routing: Routing, shared: SharedFunction | None
) -> Tensor:
    """`apply_eager` as the compiler traces it. It turns the module's state into arguments that a graph can hold."""
    if isinstance(mlp.down, DTensor) or state.weight_cache is not None or state.unfused is not None:
        # The exchange has sizes that depend on the data, the cache is a module's state, and an op takes no function.
        return _apply_outside_graph(module, state, mlp, x, routing, shared)
    recipe, bitmap = cast(Recipe, state.config.recipe), state.for_recomputation().check_in_graph(module, routing.bitmap)
    options = recipe._text, state.config.activation, _dtype(recipe, x)
    y = _experts(x, bitmap, routing.weights, *state.storage.view(mlp), *options)
    return y if shared is None else y + shared(x)


@in_graph
def _experts(
    x: Tensor, bitmap: Tensor, weights: Tensor, up: Tensor, down: Tensor, up_bias: Tensor | None,
    down_bias: Tensor | None, recipe: str, activation: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    backend = choose_backend(Recipe._from_text(recipe), activation, x.device, dtype)
    sources = ExpertWeights.of(Master(up), Master(down), up_bias, down_bias)
    return run_locally(backend, x, Routing(bitmap, weights, int(down.shape[0])), sources, up, down)


def run_locally(
    backend: Backend[Rows, Input], x: Tensor, routing: Routing, weights: ExpertWeights[Rows, Input],
    up: Tensor | None = None, down: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """y [T, H] from experts that are all on this rank. `up` and `down` are the tensors that get their gradients."""
    inputs = x, routing.weights, up, down, weights.up_bias, weights.down_bias
    transport = Local.of(routing, _needs_backward(inputs))
    return _Experts.apply(_Call(backend, transport, _send(backend, transport, x, routing), weights), *inputs)[0]


def _dtype(recipe: Recipe, x: Tensor) -> torch.dtype:
    """What an unquantized recipe computes in."""
    return x.dtype if recipe.quantized else compute_dtype(x)


def _needs_backward(inputs: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)


def _send(backend: Backend[Rows, Input], transport: Transport, x: Tensor, routing: Routing) -> Iterable[Arrival[Rows]]:
    with torch.no_grad(), without_autocast(x.device):
        return transport.dispatch(backend.quantize_tokens(x, gradient=False), routing)
