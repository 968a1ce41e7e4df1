"""The experts' forward and backward for one chunk of tokens, in one order for every backend and weight source.

On one rank the chunk is the whole batch, and each pass is one stage. sharded.py puts the exchange around the steps.
Temporaries are many times the size of x, so each is dropped as soon as its last reader has been launched. That is what
the calls of `pop` and the lists that are emptied are for.
"""

from dataclasses import dataclass, replace
from typing import Any, Generic

from torch import Tensor

from moedist.comm.sums import unpermute
from moedist.experts.adapters import NO_ADAPTERS, Adapters
from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import ChunkGradients, Input, Pairs, SavedChunk
from moedist.experts.sources import SavedWeights, WeightSource
from moedist.experts.wgrad import Finish, GradientDtypes, parameter_gradients
from moedist.quant.qtensor import Rows
from moedist.router.routing import Routing
from moedist.runtime.nested import flatten, unflatten
from moedist.runtime.stage import stage

# A value as `flatten` gives it. Autograd saves its tensors, and a stage that is given their list can free them early.
Flat = tuple[Any, list[Tensor]]


def take(skeleton: Any, tensors: list[Tensor]) -> Any:
    """Put a flat value together again, and empty its list."""
    value = unflatten(skeleton, tensors)
    tensors.clear()
    return value


@dataclass(frozen=True)
class ExpertWeights(Generic[Rows, Input]):
    """The two matrices of this rank's experts, and their contiguous biases and adapters."""

    up: WeightSource[Rows, Input]
    down: WeightSource[Rows, Input]
    up_bias: Tensor | None
    down_bias: Tensor | None
    adapters: Adapters = NO_ADAPTERS

    @staticmethod
    def of(
        up: WeightSource[Any, Any],
        down: WeightSource[Any, Any],
        *biases: Tensor | None,
        adapters: Adapters = NO_ADAPTERS,
    ) -> "ExpertWeights[Any, Any]":
        up_bias, down_bias = (None if bias is None else bias.contiguous() for bias in biases)
        return ExpertWeights(up, down, up_bias, down_bias, adapters)


AnyBackend = Backend[Any, Any]
Weights = ExpertWeights[Any, Any]


def chunk_forward(
    backend: Backend[Rows, Input], tokens: Rows, pairs: Pairs, weights: ExpertWeights[Rows, Input], backward: bool
) -> tuple[Tensor, SavedChunk[Rows], SavedWeights[Rows, Input]]:
    """Each pair's weighted output, and what a `backward` needs of the chunk and of the weights."""
    weight, up = weights.up.forward_operand(backend, backward)
    h, chunk = backend.up_forward(tokens, weight, weights.up_bias, weights.adapters.up, pairs, backward)
    del weight
    weight, down = weights.down.forward_operand(backend, backward)
    out, chunk = backend.down_forward(h, weight, weights.down_bias, weights.adapters.down, chunk)
    return out, chunk, SavedWeights(up, down, weights.down_bias, weights.adapters)


def chunk_backward(
    backend: Backend[Rows, Input], dy: Rows, chunk: list[SavedChunk[Rows]], weights: SavedWeights[Rows, Input],
    dtypes: GradientDtypes, mean: float,
) -> tuple[Tensor | None, Tensor, ChunkGradients[Rows, Input]]:  # fmt: skip
    """The gradients of each pair's token, if `dtypes` asks for any, and of its weight, and the wgrads' inputs."""
    options = weights.down_bias, weights.adapters.down, dtypes.up_bias is not None, mean
    term, shrunk = weights.adapters.up, chunk[0].up_shrunk
    dgrad, rest = backend.down_dgrad(dy, weights.down.dgrad_operand(backend), chunk.pop(), *options)
    dx = d_shrunk = None
    if dtypes.x or dtypes.weights:
        dx, d_shrunk = backend.up_dgrad(dgrad, weights.up.dgrad_operand(backend), term)
    weights.up.free()
    if term is not None and shrunk is not None:
        d_term = backend.up_term_gradients(dgrad, term, rest.up_wgrad.tokens, shrunk, d_shrunk, mean)
        rest = replace(rest, d_up_term=d_term)
    return dx, dgrad.d_weights, rest


@stage("experts forward")
def experts_forward(
    backend: Backend[Rows, Input], x: Tensor, routing: Routing, weights: ExpertWeights[Rows, Input], backward: bool
) -> tuple[Tensor, Flat | None]:
    """y on one rank, and the saved values if there is a `backward`."""
    tokens = backend.quantize_tokens(x, gradient=False)
    # There is room for k pairs a token, so that no count has to be read from the device.
    pairs = Pairs.of(routing, range(routing.num_experts), x.shape[0] * routing.weights.shape[1])
    out, chunk, saved = chunk_forward(backend, tokens, pairs, weights, backward)
    return unpermute(out, None, pairs.position, x.dtype).values, flatten(([chunk], saved)) if backward else None


def backward(
    backend: AnyBackend, dy: Tensor, skeleton: Any, saved: list[Tensor], dtypes: GradientDtypes, mean: float,
    finish: Finish,
) -> list[Tensor | None]:  # fmt: skip
    """`experts_backward`, and then `finish` on the parameters' gradients."""
    dx, d_weights, *others = experts_backward(backend, dy, skeleton, saved, dtypes, mean)
    return [dx, d_weights, *finish(others)]


@stage("experts backward", random=True)
def experts_backward(
    backend: Backend[Rows, Input], dy: Tensor, skeleton: Any, saved: list[Tensor], dtypes: GradientDtypes, mean: float
) -> list[Tensor | None]:
    """The gradients on one rank, in the order of `dtypes`. Those of the parameters are multiplied by `mean`."""
    chunk, weights = take(skeleton, saved)
    position = chunk[0].pairs.position
    dx, d_weights, *rest = chunk_backward(backend, backend.quantize_tokens(dy, True), chunk, weights, dtypes, mean)
    sums = (None, None) if dx is None else unpermute(dx, d_weights, position, dy.dtype)
    del dx, d_weights
    return [*sums, *parameter_gradients(backend, weights, rest, dtypes, mean)]
