"""The configuration of the layer, its router, its balancing and its exchange, validated once."""

from dataclasses import KW_ONLY, dataclass, field

from moedist.recipe import Recipe
from moedist.runtime.checks import check_choice, check_integer, check_multiple, check_number
from moedist.runtime.text_fields import TextFields

MAX_EXPERTS = 2048
MAX_TOP_K = 32
MAX_CHUNKS = 8
FP4_SIZE_UNIT = 32
SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")
LOSSES = ("aux_loss", "sequence_aux_loss", "global_aux_loss", "z_loss")
# The number of inputs of each activation: 2 for a gate and an up value, 1 for an up value alone.
ACTIVATIONS = {"swiglu": 2, "geglu": 2, "geglu_tanh": 2, "gpt_oss": 2, "relu2": 1}


@dataclass(frozen=True, kw_only=True)
class RouterConfig(TextFields):
    """A routing rule. The default is Mixtral's: the k largest logits, weighted by their softmax.

    score_function: what turns logits into scores.
    use_pre_softmax: take the softmax over all experts before the choice, instead of over the chosen ones after it.
    normalize: whether a token's weights sum to 1. By default they do, except with `use_pre_softmax`, and except for a
        single sigmoid or sqrtsoftplus score.
    scaling_factor: multiplies every weight, last.
    num_groups, group_topk: split the experts into `num_groups` equal runs and choose only within the best
        `group_topk` of them.
    group_score_width: a run's score is the sum of this many of its best; by default `top_k // group_topk`.
    expert_bias: the gate holds `e_score_correction_bias`, which is added to the scores for the choice alone.
    gate_bias: the gate holds `bias`, which is added to the logits.
    """

    score_function: str = "softmax"
    use_pre_softmax: bool = False
    normalize: bool | None = None
    scaling_factor: float = 1.0
    num_groups: int | None = None
    group_topk: int | None = None
    group_score_width: int | None = None
    expert_bias: bool = False
    gate_bias: bool = False

    def __post_init__(self) -> None:
        check_choice("score_function", self.score_function, SCORE_FUNCTIONS)
        for name in ("use_pre_softmax", "expert_bias", "gate_bias"):
            check_choice(name, getattr(self, name), (False, True))
        check_choice("normalize", self.normalize, (None, False, True))
        check_number("scaling_factor", self.scaling_factor)
        if self.use_pre_softmax and self.score_function != "softmax":
            raise ValueError(f"use_pre_softmax=True needs score_function='softmax', not {self.score_function!r}")
        if self.expert_bias:
            self.check_takes_bias()
        if (self.num_groups, self.group_topk, self.group_score_width) != (None, None, None):
            check_integer("num_groups", self.num_groups)
            check_integer("group_topk", self.group_topk, high=self.num_groups)
        if self.group_score_width is not None:
            check_integer("group_score_width", self.group_score_width, high=MAX_TOP_K)
        super().__post_init__()

    def check_takes_bias(self) -> None:
        if self.score_function == "softmax":
            raise ValueError("expert_bias cannot go with score_function='softmax'; use 'sigmoid' or 'sqrtsoftplus'")

    def check(self, num_experts: int, top_k: int) -> None:
        """Raise unless this rule can choose `top_k` of `num_experts` experts."""
        check_integer("num_experts", num_experts, high=MAX_EXPERTS)
        check_integer("top_k", top_k, high=MAX_TOP_K)
        if top_k > num_experts:
            raise ValueError(f"top_k={top_k} exceeds num_experts={num_experts}; use a top_k from 1 to {num_experts}")
        if self.num_groups and self.group_topk:
            check_multiple("num_experts", num_experts, self.num_groups, f"for num_groups={self.num_groups}")
            size, width = num_experts // self.num_groups, self.group_score_width
            fewest, most = 1 if width else self.group_topk, size * self.group_topk
            if not fewest <= top_k <= most:
                raise ValueError(
                    f"top_k={top_k} must be from {fewest} to {most} "
                    f"with num_groups={self.num_groups} and group_topk={self.group_topk}"
                )
            if width and width > size:
                raise ValueError(f"group_score_width={width} exceeds the {size} experts of a group; use 1 to {size}")

    def normalizes(self, top_k: int) -> bool:
        if self.normalize is not None:
            return self.normalize
        return not self.use_pre_softmax if self.score_function == "softmax" else top_k > 1

    def group_limit(self, top_k: int) -> tuple[int, int, int] | None:
        """Return the group count, how many are chosen, and how many scores rank a group. None if all are chosen."""
        if not self.num_groups or not self.group_topk or self.group_topk == self.num_groups:
            return None
        return self.num_groups, self.group_topk, self.group_score_width or top_k // self.group_topk


@dataclass(frozen=True, kw_only=True)
class BalanceConfig:
    """How one layer evens out its experts' loads. Everything is off by default, and any of these may be combined.

    aux_loss, sequence_aux_loss, global_aux_loss: the coefficients of the auxiliary loss over this rank's batch, over
        each sequence, and over the batches of all ranks.
    z_loss: the coefficient of the mean squared logsumexp of the logits.
    bias_update_rate: how far `update_balance` moves each expert's bias.
    capacity_factor: an expert takes at most ⌈T·k/E · factor⌉ of a rank's T unmasked tokens, and drops the lightest.
    """

    aux_loss: float = 0.0
    sequence_aux_loss: float = 0.0
    global_aux_loss: float = 0.0
    z_loss: float = 0.0
    bias_update_rate: float = 0.0
    capacity_factor: float | None = None

    def __post_init__(self) -> None:
        for name in (*LOSSES, "bias_update_rate"):
            check_number(name, getattr(self, name), low=0)
        if self.capacity_factor is not None:
            check_number("capacity_factor", self.capacity_factor)
            if self.capacity_factor <= 0:
                raise ValueError(f"capacity_factor={self.capacity_factor!r} must be positive, or None to drop nothing")

    @property
    def losses(self) -> list[str]:
        """The names of the losses that are on."""
        return [name for name in LOSSES if getattr(self, name)]


@dataclass(frozen=True, kw_only=True)
class ExchangeConfig:
    """How tokens travel between the ranks of sharded experts. On one rank it has no effect.

    return_bits: 8 returns outputs and input gradients as e4m3, with a scale per row.
    chunks: send the tokens in this many parts, so that one part travels while another is multiplied.
    max_rows, max_pairs: budgets for the rows that a rank sends to one peer, and for the (token, expert) pairs that it
        receives. With them all buffers have fixed sizes and the host never waits. Chunks get equal shares.
    """

    return_bits: int = 16
    chunks: int = 1
    max_rows: int | None = None
    max_pairs: int | None = None

    def __post_init__(self) -> None:
        check_choice("return_bits", self.return_bits, (16, 8))
        check_integer("chunks", self.chunks, high=MAX_CHUNKS)
        if (self.max_rows is None) != (self.max_pairs is None):
            raise ValueError(f"max_rows={self.max_rows} and max_pairs={self.max_pairs}; give both budgets or neither")
        if self.max_rows is not None:
            check_integer("max_rows", self.max_rows, high=2**31 - 1)
            check_integer("max_pairs", self.max_pairs, high=2**31 - 1)

    def check(self, hidden_size: int, recipe: Recipe) -> None:
        """Raise unless a layer of this size and recipe can use these options."""
        if self.return_bits == 8:
            check_multiple("hidden_size", hidden_size, 16, "for return_bits=8")
        if self.chunks > 1 and recipe.formats.scales_per_expert:
            raise ValueError(
                f"chunks={self.chunks} would change the results of recipe={recipe.name!r}, whose scales are shared "
                "by all of an expert's tokens; use chunks=1 or another recipe"
            )


@dataclass(frozen=True)
class MoEConfig:
    """The configuration of one MoE layer. A recipe given by name is stored as its `Recipe`.

    activation: that of all experts, shared ones too. "relu2" has no gate half.
    mlp_bias: both projections of every expert have a bias.
    shared_intermediate_size: the total width of the experts that every token goes to; 0 for none.
    shared_expert_gate: their output is weighted by the sigmoid of a logit of its own.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: KW_ONLY
    recipe: Recipe | str = "nvfp4"
    router: RouterConfig = field(default_factory=RouterConfig)
    balance: BalanceConfig = field(default_factory=BalanceConfig)
    exchange: ExchangeConfig = field(default_factory=ExchangeConfig)
    activation: str = "swiglu"
    mlp_bias: bool = False
    shared_intermediate_size: int = 0
    shared_expert_gate: bool = False

    def __post_init__(self) -> None:
        recipe = self.recipe if isinstance(self.recipe, Recipe) else Recipe.named(self.recipe)
        object.__setattr__(self, "recipe", recipe)
        for name, low in (("hidden_size", 1), ("intermediate_size", 1), ("shared_intermediate_size", 0)):
            check_integer(name, getattr(self, name), low)
            if recipe.quantized:
                check_multiple(name, getattr(self, name), FP4_SIZE_UNIT, f"for recipe={recipe.name!r}")
        for name, kind in (("router", RouterConfig), ("balance", BalanceConfig), ("exchange", ExchangeConfig)):
            if not isinstance(getattr(self, name), kind):
                raise ValueError(f"{name}={getattr(self, name)!r} must be a moedist.{kind.__name__}")
        self.router.check(self.num_experts, self.top_k)
        self.exchange.check(self.hidden_size, recipe)
        check_choice("activation", self.activation, ACTIVATIONS)
        for name in ("mlp_bias", "shared_expert_gate"):
            check_choice(name, getattr(self, name), (False, True))
        if self.shared_expert_gate and not self.shared_intermediate_size:
            raise ValueError("shared_expert_gate=True needs shared experts; give a shared_intermediate_size above 0")
        if self.balance.bias_update_rate and not self.router.expert_bias:
            raise ValueError(
                f"bias_update_rate={self.balance.bias_update_rate} has no bias to move; "
                "use a router with expert_bias=True and score_function='sigmoid' or 'sqrtsoftplus'"
            )
