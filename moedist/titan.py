"""An override for torchtitan 0.4 that runs its routed experts, and the exchange around them, with moedist.

    --override 'moedist.titan.experts={"recipe": "nvfp4"}'

torchtitan keeps its parameters, and so their names, their sharding and their checkpoints. It also keeps its router,
with the balancing bias and losses, and its shared experts. Inside its FSDP a forward sees only plain tensors: this
rank's tokens and this rank's experts. Its losses are scaled for gradients that are summed over the ranks.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import spmd_types
import torch_remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

from moedist.config import ExchangeConfig, MoEConfig
from moedist.experts.backends.choice import choose_backend
from moedist.experts.function import Run, dtype_for, sources_of
from moedist.experts.inputs import as_routing
from moedist.experts.weights import Mlp
from moedist.recipe import Recipe
from moedist.runtime.checks import check_tokens

__all__ = ["experts"]

# The parts whose work moedist takes over. It would leave out whatever another kind adds, such as a bias or an adapter.
STOCK_PARTS = {
    "w13": GroupedLinear.Config,
    "w2": GroupedLinear.Config,
    "activation_fn": SwiGLU.Config,
    "token_dispatcher": AllToAllTokenDispatcher.Config,
    "output_postprocess": type(None),
}
# Ranks tell by these that they are in the same layer. All ranks override the same configs, so they count alike.
_numbers = itertools.count(1)


class MoedistExperts(RoutedExperts):
    """torchtitan's experts, computed by moedist from its `w13.weight` [G, 2, I, H] and `w2.weight` [G, H, I]."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        layer: MoEConfig
        number: int

    def __init__(self, config: Config):
        super().__init__(config)
        self.layer, self.number = config.layer, config.number

    def forward(
        self, x_TD: Tensor, topk_scores_TK: Tensor, topk_expert_ids_TK: Tensor, num_local_tokens_per_expert_E: Tensor,
        *, padding_mask_T: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Run the experts, with zeros for padding. torchtitan finds the arguments' shardings by their names."""
        name, recompute = self.remat_region_name("moedist"), self.remat_should_recompute("moedist")
        region = torch_remat.region(self._compute, name, recompute=recompute)
        return region(x_TD, topk_expert_ids_TK, topk_scores_TK, padding_mask_T, self.w13.weight, self.w2.weight)

    def _compute(
        self, x: Tensor, index: Tensor, weights: Tensor, padding: Tensor | None, up: Tensor, down: Tensor
    ) -> Tensor:
        layer: Any = self.layer
        with spmd_types.no_typecheck():  # it has no rules for kernels, nor for bytes that hold several tensors
            mesh = spmd_sparse_mesh()
            group = None if mesh is None else mesh.get_group("ep")
            check_tokens(x, layer.hidden_size, down)
            _check_share(len(down), 1 if group is None else group.size(), layer.num_experts)
            index = index if padding is None else index.masked_fill(padding[:, None], -1)
            routing, mlp = as_routing(x, index, weights, layer.num_experts), Mlp(up.flatten(1, 2), down)
            backend = choose_backend(layer.recipe, layer.activation, x.device, dtype_for(layer.recipe, x))
            run = Run(backend, x, routing, mlp, lambda _: sources_of(mlp))
            y = run.start(group, layer.recipe, layer.exchange, self.number)()
        if spmd_types.is_type_checking():
            spmd_types.assert_type_like(y, x)
        return y

    def extra_repr(self) -> str:
        return str(self.layer.recipe)


def _check_share(held: int, ranks: int, num_experts: int) -> None:
    if held * ranks != num_experts:
        raise ValueError(
            f"each of the {ranks} expert-parallel ranks holds {held} of {num_experts} experts; "
            "build the model's config with the trainer's ParallelismConfig"
        )


@override(target=RoutedExperts.Config, description="moedist's routed experts and exchange")
def experts(
    config: RoutedExperts.Config, recipe: str = "nvfp4", exchange: dict[str, Any] | None = None, **options: Any
) -> MoedistExperts.Config:
    """Replace the routed experts. `exchange` has fields of an `ExchangeConfig`, and `options` of the `Recipe`."""
    _check_stock("routed_experts", config, RoutedExperts.Config)
    for name, kind in STOCK_PARTS.items():
        _check_stock(f"routed_experts.{name}", getattr(config, name), kind)
    sizes = config.w2.out_features, config.w2.in_features, config.w2.group_size, config.token_dispatcher.top_k
    layer = MoEConfig(*sizes, recipe=Recipe.named(recipe, **options), exchange=ExchangeConfig(**exchange or {}))
    return derive(config, MoedistExperts.Config, layer=layer, number=next(_numbers))


def _check_stock(name: str, part: object, kind: type) -> None:
    if type(part) is not kind:
        wanted = "None" if kind is type(None) else f"a plain {kind.__qualname__}"
        raise ValueError(
            f"{name} is a {type(part).__qualname__}, which moedist would not run; it must be {wanted}, "
            "so leave out the converter or transform that made it, or this override"
        )
