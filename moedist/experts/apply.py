"""`apply_experts`: the choice between the autograd function and the custom ops."""

from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.config import MoEConfig
from moedist.experts import traced
from moedist.experts.function import run_experts
from moedist.experts.inputs import Beside
from moedist.experts.replicas import Reduction
from moedist.experts.reuse import WeightCache
from moedist.experts.weights import Mlp
from moedist.recipe import Recipe
from moedist.router.routing import Routing

# The exchange has sizes that depend on the data, and the cache is state. This form imports the compiler lazily.
_run_outside_graph = torch._disable_dynamo(run_experts)


def apply_experts(
    x: Tensor, routing: Routing, mlp: Mlp, config: MoEConfig, cache: WeightCache | None = None,
    reduction: Reduction | None = None, beside: Beside | None = None,
) -> Tensor:  # fmt: skip
    """Σ w · expert(x) + beside(x) for checked tokens x [..., H]."""
    tokens, recipe, dtype = x.reshape(-1, x.shape[-1]), cast(Recipe, config.recipe), x.dtype
    if not recipe.quantized and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    if not torch.compiler.is_compiling():
        y = run_experts(tokens, routing, mlp, config, dtype, cache, reduction, beside)
    elif isinstance(mlp.down, DTensor) or cache is not None:
        y = _run_outside_graph(tokens, routing, mlp, config, dtype, cache, reduction, beside)
    else:
        inputs = tokens.to(dtype), routing.weights, *mlp, routing.bitmap
        y = traced.experts(*inputs, recipe._text, config.activation)[0].to(x.dtype)
        y = y if beside is None else y + beside(tokens)
    return y.view(x.shape)
