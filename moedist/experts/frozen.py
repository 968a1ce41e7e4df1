"""The forward of experts whose weights are `FrozenWeight`s."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from moedist.experts.activation.plain import activate_all
from moedist.experts.activation.unfused import Activation, Watched
from moedist.experts.backends.choice import choose_backend
from moedist.experts.backends.on_tiles import MAX_DECODED_LOAD
from moedist.experts.compiled import apply_outside_graph
from moedist.experts.function import run_locally, takes_w4a16
from moedist.experts.inputs import SharedFunction
from moedist.experts.passes import ExpertWeights
from moedist.experts.sources import Expanded
from moedist.experts.state import UNQUANTIZED_RECIPE, ExpertState
from moedist.experts.weights import Mlp, mesh_of
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.precision import in_compute_dtype, without_autocast
from moedist.runtime.recomputation import may_be_repeated
from moedist.runtime.replay import recorded
from moedist.w4a16.gemm import MAX_ROUTED_TOKENS, routed_gemm
from moedist.w4a16.recompute import decodes_in_registers, run
from moedist.w4a16.slots import sum_slots
from moedist.w4a16.weight import FrozenWeight, Stored


def apply_frozen(
    module: nn.Module, state: ExpertState, mlp: Mlp, x: Tensor, routing: Routing, shared: SharedFunction | None,
    sharing: tuple[int, ...] = (),
) -> Tensor:  # fmt: skip
    """`apply_eager` for matrices that are `FrozenWeight`s of an `Mlp`'s. The biases are as they were stored.

    Adapters, other ranks and a recipe need the training layer's passes. Without them there is a shorter way.
    """
    in_recipe = state.keeps_recipe and not takes_w4a16(None, routing)
    if in_recipe or mesh_of(mlp) is not None or state.adapters(module) is not None:
        return apply_outside_graph(module, state, mlp, x, routing, shared, sharing)
    if may_be_repeated():
        state.for_recomputation().check(module)
    up, down = cast(FrozenWeight, mlp.up).stored, cast(FrozenWeight, mlp.down).stored
    fixed = up, down, state.unfused or state.config.activation
    biases = state.storage.gate_first(mlp.up_bias), mlp.down_bias
    inputs = in_compute_dtype(x), routing.bitmap, routing.weights, *biases
    y = run(_traceable, _expanded, fixed, [up.tiles, down.tiles], *inputs)
    y = y if y.dtype == x.dtype else y.to(x.dtype)
    return y if shared is None else y + shared(x)


def _forward(
    up: Stored, down: Stored, activation: Activation, x: Tensor, bitmap: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    few = x.shape[0] <= MAX_ROUTED_TOKENS and weights.numel() <= MAX_DECODED_LOAD * up.shape[0]
    path = _decoded if few and decodes_in_registers(x) and not isinstance(activation, Watched) else _expanded
    return path(up, down, activation, x, bitmap, weights, *biases)


@recorded
def _decoded(
    up: Stored, down: Stored, activation: Activation, x: Tensor, bitmap: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    """Decode inside the GEMMs, which read only the chosen experts. Rows stay in token order, so nothing is sorted."""
    tokens, top_k = weights.shape
    with without_autocast(x.device):
        z = routed_gemm(x, up.tiled, biases[0], bitmap, top_k, None)
        h = activate_all(z, activation) if isinstance(activation, str) else activation(z).to(z.dtype)
        rows = routed_gemm(h, down.tiled, biases[1], bitmap, top_k, weights)
        return sum_slots(rows.view(tokens, top_k, x.shape[1]), bitmap, up.shape[0])


def _expanded(
    up: Stored, down: Stored, activation: Activation, x: Tensor, bitmap: Tensor, weights: Tensor, *biases: Tensor | None
) -> Tensor:
    """The training layer's unquantized path, on a temporary, decoded copy of the weights."""
    with without_autocast(x.device):
        backend = choose_backend(UNQUANTIZED_RECIPE, activation, x.device, x.dtype)
        sources = ExpertWeights.of(Expanded(up.tiled), Expanded(down.tiled), *biases)
        return run_locally(backend, x, Routing(bitmap, weights, up.shape[0]), sources)


def _traceable(up: Stored, down: Stored, activation: Activation, *inputs: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        return _forward(up, down, activation, *inputs)
    if not isinstance(activation, str):  # an op cannot take a function
        return _forward_outside_graph(up, down, activation, *inputs)
    return _op(*inputs, [*up[:2], *down[:2]], [*up.shape, *down.shape], activation)


_forward_outside_graph = compat.outside_graph(_forward)


@torch.library.custom_op("moedist::frozen_experts", mutates_args=())
def _op(
    x: Tensor, bitmap: Tensor, weights: Tensor, up_bias: Tensor | None, down_bias: Tensor | None,
    tensors: Sequence[Tensor], sizes: Sequence[int], activation: str,
) -> Tensor:  # fmt: skip
    up, down = (Stored(tensors[2 * at], tensors[2 * at + 1], torch.Size(sizes[3 * at : 3 * at + 3])) for at in (0, 1))
    return _forward(up, down, activation, x, bitmap, weights, up_bias, down_bias)


_op.register_fake(lambda x, *_: x.new_empty(x.shape))
