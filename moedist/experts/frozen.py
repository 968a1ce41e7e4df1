"""The forward of experts whose weights are `FrozenWeight`s."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from moedist.experts.activation.plain import activate_all
from moedist.experts.activation.unfused import Activation
from moedist.experts.backends.choice import choose_backend
from moedist.experts.function import run_locally
from moedist.experts.inputs import SharedFunction
from moedist.experts.passes import ExpertWeights
from moedist.experts.sources import Frozen
from moedist.experts.state import ExpertState
from moedist.experts.weights import Mlp
from moedist.recipe import Recipe
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.precision import compute_dtype, without_autocast
from moedist.w4a16.gemm import MAX_ROUTED_TOKENS, routed_gemm
from moedist.w4a16.recompute import decodes_in_registers, run
from moedist.w4a16.tiled import Tiled
from moedist.w4a16.weight import FrozenWeight

MAX_DECODED_LOAD = 256  # tokens for the mean expert: the bound that W4A16Linear has for one matrix
UNQUANTIZED_RECIPE = Recipe.named("bf16")


def apply_frozen(
    module: nn.Module, state: ExpertState, mlp: Mlp, x: Tensor, routing: Routing, shared: SharedFunction | None
) -> Tensor:
    """`apply_eager` for matrices that are `FrozenWeight`s of an `Mlp`'s. The biases are as they were stored."""
    state.for_recomputation().check(module)
    up, down = (cast(FrozenWeight, weight).tiled for weight in mlp[:2])
    fixed = up, down, state.unfused or state.config.activation
    biases = state.storage.gate_first(mlp.up_bias), mlp.down_bias
    inputs = x.to(compute_dtype(x)), routing.bitmap, routing.weights, *biases
    y = run(partial(_traceable, *fixed), partial(_expanded, *fixed), [up.tiles, down.tiles], *inputs).to(x.dtype)
    return y if shared is None else y + shared(x)


def _forward(
    up: Tiled, down: Tiled, activation: Activation, x: Tensor, bitmap: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    few = len(x) <= MAX_ROUTED_TOKENS and weights.numel() <= MAX_DECODED_LOAD * len(up.tiles)
    path = _decoded if few and decodes_in_registers(x) else _expanded
    with without_autocast(x.device):
        return path(up, down, activation, x, bitmap, weights, *biases)


def _decoded(
    up: Tiled, down: Tiled, activation: Activation, x: Tensor, bitmap: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    """Only the chosen experts are read. Rows stay in the order of tokens and slots, so nothing is sorted."""
    tokens, top_k = weights.shape
    z = routed_gemm(x, up, biases[0], bitmap, top_k, None)
    h = activate_all(z, activation) if isinstance(activation, str) else activation(z).to(z.dtype)
    return routed_gemm(h, down, biases[1], bitmap, top_k, weights).view(tokens, top_k, down.rows).sum(1)


def _expanded(
    up: Tiled, down: Tiled, activation: Activation, x: Tensor, bitmap: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    """The training layer's unquantized path, on a passing copy of the weights."""
    backend = choose_backend(UNQUANTIZED_RECIPE, activation, x.device, x.dtype)
    sources = ExpertWeights.of(Frozen(up), Frozen(down), *biases)
    return run_locally(backend, x, Routing(bitmap, weights, len(up.tiles)), sources)


def _traceable(up: Tiled, down: Tiled, activation: Activation, *inputs: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        return _forward(up, down, activation, *inputs)
    if not isinstance(activation, str):  # an op cannot take a function
        return _forward_outside_graph(up, down, activation, *inputs)
    return _op(*inputs, [*up[:2], *down[:2]], [*up[2:], *down[2:]], activation)


_forward_outside_graph = compat.outside_graph(_forward)


@torch.library.custom_op("moedist::frozen_experts", mutates_args=())
def _op(
    x: Tensor, bitmap: Tensor, weights: Tensor, up_bias: Tensor | None, down_bias: Tensor | None,
    tensors: Sequence[Tensor], sizes: Sequence[int], activation: str,
) -> Tensor:  # fmt: skip
    up, down = (Tiled(tensors[at], tensors[at + 1], sizes[at], sizes[at + 1]) for at in (0, 2))
    return _forward(up, down, activation, x, bitmap, weights, up_bias, down_bias)


_op.register_fake(lambda x, *_: x.new_empty(x.shape))
