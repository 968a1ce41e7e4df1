"""The experts' forward and backward over several ranks: stages, with the exchange between them.

Received rows cross from one stage to another as they came, `Packed`, since a stage cannot return views of them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moedist.comm.all_to_all import AllToAll, Arriving, Plan
from moedist.comm.layout import Packed
from moedist.comm.plan import Sharding
from moedist.comm.rows import pack_results, pack_tokens, sum_returns
from moedist.experts.backends.values import Pairs, WgradInputs
from moedist.experts.joining import Joiner
from moedist.experts.passes import AnyBackend, Flat, Weights, chunk_backward, chunk_forward, take
from moedist.experts.sources import Cached
from moedist.experts.wgrad import Finish, GradientDtypes, parameter_gradients
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.nested import flatten
from moedist.runtime.stage import stage

# The skeletons of several flat values, each with the part of their joined list that is its own.
Skeletons = list[tuple[Any, range]]


def _joined(values: list[Flat]) -> tuple[Skeletons, list[Tensor]]:
    skeletons, tensors = [], list[Tensor]()
    for skeleton, own in values:
        skeletons.append((skeleton, range(len(tensors), len(tensors) + len(own))))
        tensors += own
    return skeletons, tensors


def _split(skeletons: Skeletons, tensors: list[Tensor]) -> list[Flat]:
    """Undo `_joined`, and empty `tensors`."""
    values = [(skeleton, tensors[own.start : own.stop]) for skeleton, own in skeletons]
    tensors.clear()
    return values


class Sent(NamedTuple):
    """A forward whose tokens are on their way. `forward` empties its lists."""

    exchange: AllToAll
    plan: Plan
    arrivals: list[Arriving]
    operands: list[Weights]


def send(
    backend: AnyBackend, plan: Plan, x: Tensor, routing: Routing, weights: Callable[[bool], Weights], backward: bool
) -> Sent:
    """Start the dispatch. All that needs no counts is launched first, so the device has work while the host waits.

    `weights` gives the `ExpertWeights`, once it is told whether there is a backward.
    """
    rows = _pack_tokens(backend, plan.sharding, plan.position, x, routing)
    operands = [] if plan.sharding.room else [_operands(backend, weights(backward), backward)]
    exchange = plan.wait()
    arrivals = exchange.dispatch(rows)
    if not operands or exchange.backward != backward:  # with budgets there is no wait, so the tokens go first
        operands = [_operands(backend, weights(exchange.backward), exchange.backward)]
    return Sent(exchange, plan, arrivals, operands)


def _operands(backend: AnyBackend, weights: Weights, backward: bool) -> Weights:
    return weights if type(weights.up) is Cached else _forward_operands(backend, weights, backward)


def forward(backend: AnyBackend, sent: Sent, dtype: torch.dtype) -> tuple[Tensor, Flat | None]:
    """y in `dtype`, and the saved values if there is a backward: the plan's, the weights' and each chunk's."""
    exchange, plan, arrivals, operands = sent
    returns, chunks, kept = list[Any](), [], plan.where.kept
    combine = exchange.combine if kept is None else partial(kept.in_first_forward, exchange.combine)
    for chunk in exchange.chunks:
        own = list(operands) if len(arrivals) > 1 else operands  # the last chunk may free them
        arguments = arrivals.pop(0).wait(), chunk.pairs, own, exchange.backward
        rows, saved, saved_weights = _chunk_forward(backend, exchange.sharding, *arguments)
        returns.append(combine(chunk, rows))
        chunks.append(saved)
    del arguments, rows

    def summed() -> Tensor:
        return sum_returns(exchange.sharding, plan.position, [each.wait() for each in returns], dtype).values

    y = summed() if kept is None else kept.result(summed)
    # The compiler would choose by each rank's own sizes, and a rank that alone repeated the combine would hang.
    compat.never_recompute(y)
    return y, _joined([(None, [plan.position, plan.headers]), saved_weights, *chunks]) if exchange.backward else None


def backward(
    exchange: AllToAll, backend: AnyBackend, dy: Tensor, skeletons: Skeletons, saved: list[Tensor],
    dtypes: GradientDtypes, mean: float, finish: Finish,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients, in the order of `dtypes`. Those of the experts' parameters are multiplied by `mean`."""
    (_, (position, headers)), weights, *chunks = _split(skeletons, saved)
    sharding, wanted = exchange.sharding, dtypes._replace(x=dy.dtype)  # a peer may need its rows even if we do not
    position = exchange.start_backward(position, headers, dy, *(each for _, kept in chunks for each in kept))
    arrivals = exchange.dispatch(_pack_gradients(backend, sharding, position, dy))
    skeleton, operands = _dgrad_operands(backend, *weights, len(chunks) > 1)

    returns, rests = [], []
    for chunk, kept in zip(exchange.chunks, chunks, strict=True):
        own = list(operands) if len(arrivals) > 1 else operands  # the last chunk may free them
        rows, rest = _chunk_backward(backend, sharding, arrivals.pop(0).wait(), *kept, skeleton, own, wanted, mean)
        returns.append(exchange.combine(chunk, rows))
        rests.append(rest)
    skeletons, left = _joined(rests)
    del rows, rest, rests

    if compat.tracing() and not (dtypes.x or dtypes.weights):
        # The compiler would drop a transfer that nothing reads, and leave a peer waiting for it.
        left += [each.wait().data for each in returns]
        return [None, None, *_parameter_gradients(backend, sharding, headers, skeletons, left, dtypes, mean)]
    gradients = finish(_parameter_gradients(backend, sharding, headers, skeletons, left, dtypes, mean))
    return [*sum_returns(sharding, position, [each.wait() for each in returns], dy.dtype), *gradients]


@stage("quantize tokens")
def _pack_tokens(
    backend: AnyBackend, sharding: Sharding, position: Tensor, x: Tensor, routing: Routing
) -> list[Packed]:
    return pack_tokens(sharding, position, x, backend.token_form(gradient=False), routing)


@stage("quantize tokens", random=True)
def _pack_gradients(backend: AnyBackend, sharding: Sharding, position: Tensor, dy: Tensor) -> list[Packed]:
    return pack_tokens(sharding, position, dy, backend.token_form(True), None, backend.token_seed(dy.device, True))


@stage("weight operands")
def _forward_operands(backend: AnyBackend, weights: Weights, backward: bool) -> Weights:
    up, down = (Cached(*source.forward_operand(backend, backward)) for source in (weights.up, weights.down))
    return replace(weights, up=up, down=down)


@stage("weight operands", random=True)
def _dgrad_operands(backend: AnyBackend, skeleton: Any, saved: list[Tensor], both: bool) -> Flat:
    """The up matrix's is made here only if several chunks share it. One chunk frees the down matrix's first."""
    weights = take(skeleton, saved)
    for weight in (weights.down, weights.up) if both else (weights.down,):
        weight.prepare(backend)
    return flatten(weights)


@stage("experts forward")
def _chunk_forward(
    backend: AnyBackend, sharding: Sharding, tokens: Packed, room: int, weights: list[Weights], backward: bool
) -> tuple[Packed, Any, Any]:
    pairs = Pairs.of(Routing(tokens.bitmap, tokens.weights, sharding.num_experts), sharding.experts, room)
    out, chunk, saved = chunk_forward(backend, tokens.rows, pairs, weights.pop(), backward)
    rows = pack_results(sharding, out, None, pairs.position)
    return (rows, flatten([replace(chunk, tokens=tokens)]), flatten(saved)) if backward else (rows, None, None)


@stage("experts backward", random=True)
def _chunk_backward(
    backend: AnyBackend, sharding: Sharding, dy: Packed, skeleton: Any, saved: list[Tensor], weights_skeleton: Any,
    operands: list[Tensor], dtypes: GradientDtypes, mean: float,
) -> tuple[Packed, Flat]:  # fmt: skip
    chunk, weights = take(skeleton, saved), take(weights_skeleton, operands)
    tokens, position = chunk[0].tokens, chunk[0].pairs.position
    chunk[0] = replace(chunk[0], tokens=tokens.rows)
    dx, d_weights, rest = chunk_backward(backend, dy.rows, chunk, weights, dtypes, mean)
    permuted = rest.down_wgrad.permuted if sharding.options.chunks == 1 else None
    up, down = replace(rest.up_wgrad, tokens=tokens), replace(rest.down_wgrad, tokens=dy, permuted=permuted)
    assert dx is not None
    rows = pack_results(sharding, dx, d_weights, position)
    return rows, flatten((weights, replace(rest, up_wgrad=up, down_wgrad=down)))


@stage("weight gradients", random=True)
def _parameter_gradients(
    backend: AnyBackend, sharding: Sharding, headers: Tensor, skeletons: Skeletons, tensors: list[Tensor],
    dtypes: GradientDtypes, mean: float,
) -> list[Tensor | None]:  # fmt: skip
    chunks = []
    for flat in _split(skeletons, tensors):
        weights, chunk = take(*flat)
        chunks.append(chunk)
    del chunk
    several = len(chunks) > 1 and (dtypes.up or dtypes.down)
    join = Joiner(sharding, headers, [chunk.up_wgrad for chunk in chunks]) if several else _unpacked
    return parameter_gradients(backend, weights, chunks, dtypes, mean, join)


def _unpacked(chunks: list[WgradInputs[Any, Any]]) -> WgradInputs[Any, Any]:
    chunk = chunks.pop()
    return replace(chunk, tokens=chunk.tokens.rows)
