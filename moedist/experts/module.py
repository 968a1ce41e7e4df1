"""`Experts`: the parameters of all expert MLPs, whole or sharded."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.checks import FLOAT_DTYPES, check_choice
from moedist.config import MAX_TOP_K, MoEConfig
from moedist.experts import traced
from moedist.experts.function import run_experts
from moedist.experts.reuse import WeightCache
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

    def reset_parameters(self) -> None:
        """Each matrix as `nn.Linear` would draw it."""
        for weight in (self.gate_up_proj, self.down_proj):
            nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)

    def flatten_tokens(self, x: Tensor) -> Tensor:
        """x [..., H] as [T, H], or a ValueError if these experts cannot take it."""
        hidden = self.config.hidden_size
        if x.ndim == 0 or x.shape[-1] != hidden:
            raise ValueError(f"x has the shape {tuple(x.shape)}; its last dimension must be hidden_size={hidden}")
        check_choice("x.dtype", x.dtype, FLOAT_DTYPES)
        check_choice("the experts' dtype", self.down_proj.dtype, FLOAT_DTYPES)
        if x.device != self.down_proj.device:
            raise ValueError(f"x is on {x.device}; it must be on the experts' device, {self.down_proj.device}")
        return x.reshape(-1, hidden)

    def forward(self, x: Tensor, index: Tensor | Routing, weights: Tensor | None = None) -> Tensor:
        """Σ weights · expert(x), for x [..., H] and either `index` and `weights` [..., k] or a `Routing`.

        Indices may come in any order. One outside [0, E) is skipped and gets zero gradient; duplicates add up.
        """
        tokens = self.flatten_tokens(x)
        routing = self._routing(tokens, index, weights)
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
        parameters = local = cast(Tensor, self.gate_up_proj), cast(Tensor, self.down_proj)
        gate_up, down, group = *parameters, None
        if isinstance(gate_up, DTensor) and isinstance(down, DTensor):
            local, group = (gate_up.to_local(), down.to_local()), down.device_mesh.get_group()
        if self.weight_cache is not None:
            self.weight_cache.expect(parameters, local)
        return run_experts(tokens, routing, *local, recipe, dtype, group, self.weight_cache)

    # The exchange has sizes that depend on the data, and the cache is state. This form imports the compiler lazily.
    _run_outside_graph = torch._disable_dynamo(_run)

    def _routing(self, tokens: Tensor, index: Tensor | Routing, weights: Tensor | None) -> Routing:
        experts = self.config.num_experts
        if isinstance(index, Routing):
            if weights is not None:
                raise ValueError("a Routing holds its own weights; pass it without weights")
            if (len(index.bitmap), index.num_experts, index.device) != (len(tokens), experts, tokens.device):
                raise ValueError(
                    f"the Routing is of {len(index.bitmap)} tokens and {index.num_experts} experts on {index.device}; "
                    f"it must be of {len(tokens)} and {experts} on {tokens.device}"
                )
            return index
        if weights is None or index.ndim == 0 or weights.shape != index.shape:
            shape = None if weights is None else tuple(weights.shape)
            raise ValueError(f"index has the shape {tuple(index.shape)} and weights {shape}; both must be [..., k]")
        top_k = index.shape[-1]
        if index.shape[:-1].numel() != len(tokens) or not 1 <= top_k <= MAX_TOP_K:
            raise ValueError(
                f"index has the shape {tuple(index.shape)}; "
                f"it must hold 1 to {MAX_TOP_K} experts for each of the {len(tokens)} tokens"
            )
        if index.is_floating_point() or index.dtype == torch.bool:
            raise ValueError(f"index is {index.dtype}; it must hold integer expert indices")
        if not index.device == weights.device == tokens.device:
            raise ValueError(f"index is on {index.device} and weights on {weights.device}; x is on {tokens.device}")
        return Routing.from_indices(index.reshape(-1, top_k), weights.reshape(-1, top_k), experts)

    def extra_repr(self) -> str:
        config = self.config
        return f"{config.num_experts} × ({config.hidden_size} → {config.intermediate_size}), {config.recipe}"


def expert_layers(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]
