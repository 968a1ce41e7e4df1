"""`apply_experts`: the choice between the autograd function and the custom ops."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.backend import compute_dtype
from moedist.experts import traced
from moedist.experts.function import run_experts
from moedist.experts.inputs import Beside
from moedist.experts.state import ExpertState
from moedist.experts.weights import Mlp, as_stack
from moedist.recipe import Recipe
from moedist.router.routing import Routing

# The exchange has sizes that depend on the data, the cache is state, and an op cannot take a function.
# This form imports the compiler lazily.
_run_outside_graph = torch._disable_dynamo(run_experts)


def apply_experts(x: Tensor, routing: Routing, mlp: Mlp, state: ExpertState, beside: Beside | None = None) -> Tensor:
    """Σ w · expert(x) + beside(x) for checked tokens x [..., H], and parameters as they are stored."""
    tokens, recipe = x.reshape(-1, x.shape[-1]), cast(Recipe, state.config.recipe)
    dtype = x.dtype if recipe.quantized else compute_dtype(x)
    if not torch.compiler.is_compiling():
        y = run_experts(tokens, routing, mlp, state, dtype, beside)
    elif isinstance(mlp.down, DTensor) or state.weight_cache is not None or state.unfused is not None:
        y = _run_outside_graph(tokens, routing, mlp, state, dtype, beside)
    else:
        mlp = state.storage.view(mlp)
        inputs = tokens.to(dtype), routing.weights, as_stack(mlp.up), *mlp[1:], routing.bitmap
        y = traced.experts(*inputs, recipe._text, state.config.activation)[0].to(x.dtype)
        y = y if beside is None else y + beside(tokens)
    return y.view(x.shape)
