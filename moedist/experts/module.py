"""`Experts`: the parameters of all expert MLPs, whole or sharded."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.checks import check_tokens
from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.apply import apply_experts
from moedist.experts.inputs import Routed, as_routing
from moedist.experts.replicas import Reduction
from moedist.experts.reuse import WeightCache
from moedist.experts.weights import Mlp
from moedist.router.routing import Routing
from moedist.shards import draw_like_linear_, share_of


class Experts(nn.Module):
    """`gate_up_proj` [E, 2I, H], gate half first, or `up_proj` [E, I, H] without a gate, and `down_proj` [E, H, I].

    With `mlp_bias`, each has a bias of its name and `_bias`. After `shard_experts` the parameters are DTensors, and
    their mesh is all that this module knows of the ranks.
    """

    down_proj: nn.Parameter

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        hidden, width, parts = config.hidden_size, config.intermediate_size, ACTIVATIONS[config.activation]
        shapes = {"gate_up_proj" if parts == 2 else "up_proj": (parts * width, hidden), "down_proj": (hidden, width)}
        biases = {f"{name}_bias": shape[:1] for name, shape in shapes.items() if config.mlp_bias}
        for name, shape in (shapes | biases).items():
            setattr(self, name, nn.Parameter(torch.empty(config.num_experts, *shape, device=device, dtype=dtype)))
        self._names = (*shapes, *biases)
        self.weight_cache: WeightCache | None = None  # set inside `reuse_weights`
        self.reduction = Reduction()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each matrix as `nn.Linear` would draw it, and the same however the experts are sharded."""
        up, down, *biases = self.mlp()
        for weight in (up, down):
            draw_like_linear_(weight)
        for bias in biases:
            if bias is not None:
                nn.init.zeros_(bias)

    def mlp(self) -> Mlp:
        return Mlp(*[getattr(self, name) for name in self._names])

    def forward(self, x: Tensor, index: Tensor | Routing | Routed, weights: Tensor | None = None) -> Tensor:
        """Σ weights · expert(x), for x [..., H] and either `index` and `weights` [..., k] or a `Routing`.

        Indices may come in any order. One outside [0, E) is skipped and gets zero gradient; duplicates add up.
        """
        check_tokens(x, self.config.hidden_size, self.down_proj)
        choice, beside = (index.routing, index.beside) if isinstance(index, Routed) else (index, None)
        routing = as_routing(x, choice, weights, self.config.num_experts)
        return apply_experts(x, routing, self.mlp(), self.config, self.weight_cache, self.reduction, beside)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Sharded experts take their share of a whole tensor, and refuse another rank's."""
        for name, parameter in self.named_parameters(recurse=False):
            given = state_dict.get(prefix + name)
            if isinstance(parameter, DTensor) and isinstance(given, Tensor) and given.shape == parameter.shape:
                state_dict[prefix + name] = share_of(prefix + name, given, parameter)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        config = self.config
        sizes = f"{config.num_experts} × ({config.hidden_size} → {config.intermediate_size})"
        return f"{sizes}, {config.activation}, {config.recipe}"


def expert_layers(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]
