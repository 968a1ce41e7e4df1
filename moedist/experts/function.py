"""Dispatch, experts and combine as one autograd function, because the bytes between them are not differentiable.

Eager and compiled calls both go through it. In a compiled one, the stages that it calls are custom ops.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.comm.all_to_all import Plan
from moedist.config import ExchangeConfig
from moedist.experts import passes, sharded
from moedist.experts.accumulation.gradient_sum import GradientSum
from moedist.experts.adapters import NO_ADAPTERS, Adapters
from moedist.experts.backends.choice import choose_backend
from moedist.experts.backends.on_tiles import are_few
from moedist.experts.divisor import check_surroundings, divisor_of
from moedist.experts.inputs import SharedFunction
from moedist.experts.passes import AnyBackend, ExpertWeights, Weights
from moedist.experts.replicas import local_part
from moedist.experts.sources import Frozen, Master
from moedist.experts.state import UNQUANTIZED_RECIPE, ExpertState, stored_tensors
from moedist.experts.weights import Mlp, RankShare
from moedist.experts.wgrad import Finish, GradientDtypes
from moedist.recipe import Recipe
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.first_order import first_order, needs_backward
from moedist.runtime.precision import compute_dtype, without_autocast
from moedist.runtime.recomputation import may_be_repeated


class Gradients(NamedTuple):
    """What the backward must know of the parameters beside their values.

    mean: the factor on their gradients, which makes the sum over the ranks a mean.
    watched: sharded parameters that the backward reads. Autograd does not see a change made through a DTensor.
    total: where their gradients are summed, inside `accumulate`.
    """

    mean: float = 1.0
    watched: Sequence[Tensor] = ()
    total: GradientSum | None = None


class _Call(NamedTuple):
    """The arguments of `_Experts` that autograd need not see.

    forward: gives y, and the saved values if there is a backward.
    backward: takes those, as `passes.backward` does.
    """

    backend: AnyBackend
    forward: Callable[[], tuple[Tensor, passes.Flat | None]]
    backward: Callable[..., list[Tensor | None]]
    gradients: Gradients


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """`inputs` are x, the routing's weights, and `Run.parameters`. The empty result is for `first_order`."""
        with without_autocast(cast(Tensor, inputs[0]).device):
            y, saved = call.forward()
        link = y.new_empty(0)
        if saved is not None:
            ctx.save_for_backward(*saved[1], link)
            needs = zip(inputs, ctx.needs_input_grad[1:], strict=True)
            wanted: list[Any] = [each.dtype if need and each is not None else None for each, need in needs]
            dtypes = GradientDtypes._make([*wanted[:6], tuple(wanted[6:]), False])
            up_shape = None if inputs[2] is None or inputs[2].ndim == 3 else inputs[2].shape  # of interleaved halves
            mean, watched, total = call.gradients
            versions = [(parameter, compat.version_of(parameter)) for parameter in watched]
            ctx.rest = call.backward, call.backend.for_backward, saved[0], dtypes, mean, up_shape, versions
            ctx.total, ctx.recomputed_in = total if any(wanted[2:6]) else None, compat.backward_id()
        return y, link

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: list[Tensor], dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        backward, backend, skeleton, dtypes, mean, up_shape, versions = ctx.rest
        for parameter, version in versions:
            if compat.version_of(parameter) != version:
                raise RuntimeError("an expert weight was modified by an inplace operation between forward and backward")
        tensors.pop()  # the link
        ctx.maybe_clear_saved_tensors()  # so that the backward can free each one early, unless the graph is retained
        finish: Finish = list
        if ctx.total is not None and ctx.total.postpones():
            dtypes = dtypes._replace(postponed=True)
            finish = partial(ctx.total.add, ctx.recomputed_in, backend, dtypes, mean)
        with without_autocast(dy.device):
            dx, d_weights, d_up, *others = backward(backend, dy, skeleton, tensors, dtypes, mean, finish)
        return None, dx, d_weights, d_up if d_up is None or up_shape is None else d_up.view(up_shape), *others


def apply_eager(
    module: nn.Module, state: ExpertState, mlp: Mlp, x: Tensor, routing: Routing, shared: SharedFunction | None,
    sharing: tuple[int, ...] = (),
) -> Tensor:  # fmt: skip
    """Σ w · expert(x) + shared(x), for checked tokens x [T, H] and the module's parameters as they are stored.

    With sharded experts, all ranks must call it. `sharing` are the ranks of a `TokenSplit` that x is a part of.
    """
    terms = state.adapters(module)
    if may_be_repeated():
        state.for_recomputation(terms).check(module)
    share = RankShare.of(mlp, state.storage, state.reduction)
    recipe = UNQUANTIZED_RECIPE if state.frozen and takes_w4a16(share.group, routing) else state.recipe
    activation = state.unfused or state.config.activation
    backend = choose_backend(recipe, activation, x.device, dtype_for(recipe, x), state.frozen)
    adapters = NO_ADAPTERS if terms is None else terms.mapped(partial(_own_share, state))
    weights, total = _weights_and_sum(module, state, mlp, share.local, adapters, backend)

    receivers = total.receivers() if total is not None and total.widened else share.local
    parameters: Sequence[Tensor | None] = (None, None, *receivers[2:]) if state.frozen else receivers
    parameters = parameters if terms is None else (*parameters, *adapters.tensors)
    mean = 1 / share.ranks
    if state.ranks:
        mean = 1 / divisor_of(state, share.ranks, len(sharing) or 1)
        if needs_backward(*parameters):
            check_surroundings(module, x, sharing)
    gradients = Gradients(mean, () if share.group is None else _watched(mlp, terms, recipe), total)
    run = Run(backend, x, routing, parameters, weights, gradients)
    finish = run.start(share.group, recipe, state.config.exchange, state.identity.number if state.identity else 0)
    if shared is None:
        return finish()
    more = shared(x)  # launched while the tokens travel
    return finish() + more


def _weights_and_sum(
    module: nn.Module, state: ExpertState, mlp: Mlp, local: Mlp, adapters: Adapters, backend: AnyBackend
) -> tuple[Callable[[bool], Weights], GradientSum | None]:
    """`Run.weights` and `Gradients.total`, as the enclosing `accumulate` or `reuse_weights` block has them, if any."""
    cache, total = state.weight_cache, state.gradient_sum
    stored = [] if cache is None and total is None else stored_tensors(module, mlp)
    if total is not None and not total.joins(stored):
        cache = total = None

    def weights(backward: bool) -> Weights:
        if cache is None:
            return sources_of(local, adapters)
        return ExpertWeights.of(*cache.sources(stored, local, backend, backward), *local[2:], adapters=adapters)

    return weights, total


def _watched(mlp: Mlp, terms: Adapters | None, recipe: Recipe) -> list[Tensor]:
    """The sharded parameters that the backward reads."""
    read = [mlp.down_bias, *(mlp[:2] if recipe.keeps_inputs else ()), *(() if terms is None else terms.tensors)]
    return [parameter for parameter in read if isinstance(parameter, DTensor)]


def takes_w4a16(group: dist.ProcessGroup | None, routing: Routing) -> bool:
    """Whether a frozen layer has so few pairs that it takes the W4A16 GEMM in place of its recipe.

    Ranks that exchange tokens never do, since each would choose by its own count and they must all choose alike.
    """
    return (group is None or group.size() == 1) and are_few(routing.weights.numel(), routing.num_experts)


def _own_share(state: ExpertState, adapter: Tensor) -> Tensor:
    return (local_part(adapter, state.reduction) if isinstance(adapter, DTensor) else adapter).contiguous()


def run_locally(
    backend: AnyBackend, x: Tensor, routing: Routing, weights: Weights, up: Tensor | None = None,
    down: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """y [T, H] from experts that are all on this rank. `up` and `down` are the tensors that get their gradients."""
    return Run(backend, x, routing, (up, down, weights.up_bias, weights.down_bias), lambda _: weights).locally()


class Run(NamedTuple):
    """One forward of this rank's experts.

    parameters: the tensors that get the gradients of an `Mlp`'s, and then `Adapters.tensors`.
    weights: gives their sources, once it is told whether there is a backward.
    """

    backend: AnyBackend
    x: Tensor
    routing: Routing
    parameters: Sequence[Tensor | None]
    weights: Callable[[bool], Weights]
    gradients: Gradients = Gradients()

    def locally(self) -> Tensor:
        """y from experts that are all on this rank."""
        backend, x, routing, parameters, weights, gradients = self
        inputs = x, routing.weights, *parameters
        backward = needs_backward(*inputs)
        forward = partial(passes.experts_forward, backend, x, routing, weights(backward), backward)
        return _Experts.apply(_Call(backend, forward, passes.backward, gradients), *inputs)[0]

    def start(
        self, group: dist.ProcessGroup | None, recipe: Recipe, options: ExchangeConfig, layer: int | Tensor,
        checkpointed: bool = False,
    ) -> Callable[[], Tensor]:  # fmt: skip
        """Start sending the tokens if there are other ranks. What it returns does the rest, and gives y."""
        if group is None or group.size() == 1:
            return self.locally
        backend, x, routing, parameters, weights, gradients = self
        inputs = [x, routing.weights, *parameters]
        backward = needs_backward(*inputs)
        terms = {"recipe": recipe, "hidden_size": int(x.shape[1]), "the activations' dtype": backend.dtype}
        terms["the use of adapters"] = len(parameters) > len(Mlp._fields)
        plan = Plan(routing, group, options, terms, backward, layer, checkpointed)
        with torch.no_grad(), without_autocast(x.device):
            sent = sharded.send(backend, plan, x, routing, weights, backward)
        if sent.exchange.backward and not backward:  # a peer's backward needs this rank's experts, so y leads to them
            inputs[1] = routing.weights.detach().requires_grad_()
        forward, reverse = partial(sharded.forward, backend, sent, x.dtype), partial(sharded.backward, sent.exchange)
        return lambda: _Experts.apply(_Call(backend, forward, reverse, gradients), *inputs)[0]


def sources_of(mlp: Mlp, adapters: Adapters = NO_ADAPTERS) -> Weights:
    """The weights of a `RankShare`'s `Mlp`, read anew by each forward."""
    source: Any = Master if isinstance(mlp.up, Tensor) else Frozen
    return ExpertWeights.of(source(mlp.up), source(mlp.down), mlp.up_bias, mlp.down_bias, adapters=adapters)


def dtype_for(recipe: Recipe, x: Tensor) -> torch.dtype:
    """The dtype in which an unquantized recipe computes, which follows autocast. For other recipes it is x's."""
    return x.dtype if recipe.quantized else compute_dtype(x)
