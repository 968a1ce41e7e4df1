"""The layer's and the router's configuration, validated once."""

from dataclasses import KW_ONLY, dataclass, field

from moedist.checks import check_choice, check_integer, check_multiple, check_number
from moedist.json_fields import JsonFields
from moedist.recipe import Recipe

MAX_EXPERTS = 2048
MAX_TOP_K = 32
FP4_SIZE_UNIT = 32


@dataclass(frozen=True, kw_only=True)
class RouterConfig(JsonFields):
    """A routing rule. The default is Mixtral's: the k largest logits, weighted by their softmax.

    use_pre_softmax: take the softmax over all experts instead, and do not renormalise the chosen weights.
    scaling_factor: multiplies every weight.
    num_groups, group_topk: split the experts into `num_groups` equal runs and choose only within the best
        `group_topk` of them. A run's score is the sum of its best `top_k // group_topk` scores.
    """

    use_pre_softmax: bool = False
    scaling_factor: float = 1.0
    num_groups: int | None = None
    group_topk: int | None = None

    def __post_init__(self) -> None:
        check_choice("use_pre_softmax", self.use_pre_softmax, (False, True))
        check_number("scaling_factor", self.scaling_factor)
        if self.num_groups is not None or self.group_topk is not None:
            check_integer("num_groups", self.num_groups)
            check_integer("group_topk", self.group_topk, high=self.num_groups)
        super().__post_init__()

    def check(self, num_experts: int, top_k: int) -> None:
        """Raise unless this rule can choose `top_k` of `num_experts` experts."""
        check_integer("num_experts", num_experts, high=MAX_EXPERTS)
        check_integer("top_k", top_k, high=MAX_TOP_K)
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} exceeds num_experts={num_experts}; use a top_k from 1 to {num_experts}")
        if self.num_groups and self.group_topk:
            check_multiple("num_experts", num_experts, self.num_groups, f"for num_groups={self.num_groups}")
            reachable = num_experts // self.num_groups * self.group_topk
            if not self.group_topk <= top_k <= reachable:
                raise ValueError(
                    f"top_k={top_k} must be from {self.group_topk} to {reachable} "
                    f"with num_groups={self.num_groups} and group_topk={self.group_topk}"
                )


@dataclass(frozen=True)
class MoEConfig:
    """Sizes, recipe and routing rule of one layer. A recipe given by name is stored as its `Recipe`."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: KW_ONLY
    recipe: Recipe | str = "nvfp4"
    router: RouterConfig = field(default_factory=RouterConfig)

    def __post_init__(self) -> None:
        recipe = self.recipe if isinstance(self.recipe, Recipe) else Recipe.named(self.recipe)
        object.__setattr__(self, "recipe", recipe)
        for name in ("hidden_size", "intermediate_size"):
            check_integer(name, getattr(self, name))
            if recipe.quantized:
                check_multiple(name, getattr(self, name), FP4_SIZE_UNIT, f"for recipe={recipe.name!r}")
        if not isinstance(self.router, RouterConfig):
            raise ValueError(f"router={self.router!r} must be a moedist.RouterConfig")
        self.router.check(self.num_experts, self.top_k)
