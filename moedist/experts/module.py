"""`Experts`: the parameters of all expert MLPs, whole or sharded."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.checks import check_tokens
from moedist.config import MoEConfig
from moedist.experts import traced
from moedist.experts.function import run_experts
from moedist.experts.inputs import as_routing
from moedist.experts.reuse import WeightCache
from moedist.experts.weights import Weights
from moedist.recipe import Recipe
from moedist.router.routing import Routing


class Experts(nn.Module):
    """SwiGLU experts, with `gate_up_proj` [E, 2I, H], gate half first, and `down_proj` [E, H, I].

    After `shard_experts` the parameters are DTensors, and their mesh is all that this module knows of the ranks.
    """

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        experts, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * width, hidden, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, width, device=device, dtype=dtype))
        self.weight_cache: WeightCache | None = None  # set inside `reuse_weights`
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each matrix as `nn.Linear` would draw it. A rank draws every share, so one seed gives unlike experts."""
        weights = self.weights()
        rank, ranks = (0, 1) if weights.group is None else (weights.group.rank(), weights.group.size())
        for weight in weights.local:
            bound = weight.shape[-1] ** -0.5
            for owner in range(ranks):
                (weight if owner == rank else torch.empty_like(weight)).uniform_(-bound, bound)

    def weights(self) -> Weights:
        return Weights.of(self.gate_up_proj, self.down_proj)

    def forward(self, x: Tensor, index: Tensor | Routing, weights: Tensor | None = None) -> Tensor:
        """Σ weights · expert(x), for x [..., H] and either `index` and `weights` [..., k] or a `Routing`.

        Indices may come in any order. One outside [0, E) is skipped and gets zero gradient; duplicates add up.
        """
        check_tokens(x, self.config.hidden_size, self.down_proj)
        tokens, routing = x.reshape(-1, x.shape[-1]), as_routing(x, index, weights, self.config.num_experts)
        recipe, dtype = cast(Recipe, self.config.recipe), x.dtype
        if not recipe.quantized and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        if not torch.compiler.is_compiling():
            y = self._run(tokens, routing, recipe, dtype)
        elif isinstance(self.down_proj, DTensor) or self.weight_cache is not None:
            y = self._run_outside_graph(tokens, routing, recipe, dtype)
        else:
            inputs = tokens.to(dtype), routing.bitmap, routing.weights, self.gate_up_proj, self.down_proj
            y = traced.experts(*inputs, recipe._json)[0].to(x.dtype)
        return y.view(x.shape)

    def _run(self, tokens: Tensor, routing: Routing, recipe: Recipe, dtype: torch.dtype) -> Tensor:
        return run_experts(tokens, routing, self.weights(), recipe, dtype, self.weight_cache)

    # The exchange has sizes that depend on the data, and the cache is state. This form imports the compiler lazily.
    _run_outside_graph = torch._disable_dynamo(_run)

    def extra_repr(self) -> str:
        config = self.config
        return f"{config.num_experts} × ({config.hidden_size} → {config.intermediate_size}), {config.recipe}"


def expert_layers(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]
