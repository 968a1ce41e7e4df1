"""The trainer's settings: one dataclass for each Hydra group, validated once."""

import difflib
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self, TypeVar

from moedist.checks import check_choice, check_integer, check_multiple, check_number
from moedist.config import BalanceConfig, ExchangeConfig, MoEConfig, RouterConfig
from moedist.parallel.clip import check_max_norm
from moedist.recipe import Recipe

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(MoEConfig):
    num_layers: int
    num_heads: int
    bf16_layers: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("model.num_layers", self.num_layers)
        check_integer("model.num_heads", self.num_heads)
        check_multiple("model.hidden_size", self.hidden_size, 2 * self.num_heads, f"for {self.num_heads} rotary heads")
        if not isinstance(self.bf16_layers, list):
            raise ValueError(f"model.bf16_layers={self.bf16_layers!r} must be a list of layers, such as [0,-1]")
        for layer in self.bf16_layers:
            check_integer("model.bf16_layers", layer, -self.num_layers, self.num_layers - 1)


@dataclass(frozen=True)
class DataSettings:
    sequence_length: int
    batch_size: int
    validation_batches: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_integer(f"data.{name}", value)


@dataclass(frozen=True)
class ParallelSettings:
    shard_experts: bool
    device: str
    timeout_seconds: float

    def __post_init__(self) -> None:
        check_choice("parallel.shard_experts", self.shard_experts, (True, False))
        check_choice("parallel.device", self.device, ("auto", "cuda", "cpu"))
        check_number("parallel.timeout_seconds", self.timeout_seconds, low=1)


@dataclass(frozen=True)
class OptimizerSettings:
    lr: float
    betas: list[float]
    weight_decay: float
    warmup_steps: int
    final_lr_fraction: float
    max_grad_norm: float

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "final_lr_fraction"):
            check_number(f"optimizer.{name}", getattr(self, name), low=0)
        check_max_norm("optimizer.max_grad_norm", self.max_grad_norm)
        check_integer("optimizer.warmup_steps", self.warmup_steps, low=0)
        if not isinstance(self.betas, list) or len(self.betas) != 2:
            raise ValueError(f"optimizer.betas={self.betas!r} must be two numbers, such as [0.9,0.95]")
        for beta in self.betas:
            check_number("optimizer.betas", beta, low=0, high=0.999999)


@dataclass(frozen=True)
class Settings:
    model: ModelSettings
    data: DataSettings
    parallel: ParallelSettings
    optimizer: OptimizerSettings
    steps: int
    accumulation_steps: int
    seed: int
    log_every: int

    def __post_init__(self) -> None:
        check_integer("steps", self.steps)
        check_integer("accumulation_steps", self.accumulation_steps)
        check_integer("seed", self.seed, low=0, high=2**63 - 1)
        check_integer("log_every", self.log_every)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """From the composed Hydra configuration, in which the recipe and the balancing are groups of their own."""
        values = dict(values)
        recipe = _build(Recipe, "recipe.", values.pop("recipe", None))
        balance = _build(BalanceConfig, "balance.", values.pop("balance", None))
        model = dict(_mapping("model.", values.get("model")))
        router = _build(RouterConfig, "model.router.", model.pop("router", {}))
        exchange = _build(ExchangeConfig, "model.exchange.", model.pop("exchange", {}))
        parts = {"recipe": recipe, "router": router, "balance": balance, "exchange": exchange}
        values["model"] = _build(ModelSettings, "model.", model, **parts)
        for name, kind in (("data", DataSettings), ("parallel", ParallelSettings), ("optimizer", OptimizerSettings)):
            values[name] = _build(kind, f"{name}.", values.get(name))
        return _build(cls, "", values)

    def check_ranks(self, ranks: int) -> None:
        reason = f"to be split over {ranks} ranks with accumulation_steps={self.accumulation_steps}"
        check_multiple("data.batch_size", self.data.batch_size, ranks * self.accumulation_steps, reason)
        if self.parallel.shard_experts:
            check_multiple("model.num_experts", self.model.num_experts, ranks, f"to be sharded over {ranks} ranks")


def _mapping(prefix: str, values: Any) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ValueError(f"{prefix[:-1]}={values!r} must be a group of keys, set as {prefix}KEY=VALUE")
    return values


def _build(kind: type[T], prefix: str, values: Any, **given: Any) -> T:
    """Hydra accepts any key that is added with +, so unknown ones are refused here."""
    known = {each.name: each for each in fields(kind) if each.name not in given}  # type: ignore[arg-type]
    for key in _mapping(prefix, values):
        if key not in known:
            names = difflib.get_close_matches(str(key), known, n=1) or known
            raise ValueError(f"{prefix}{key} is not a setting; use {', '.join(prefix + name for name in names)}")
    for name, each in known.items():
        if name not in values and each.default is MISSING and each.default_factory is MISSING:
            raise ValueError(f"{prefix}{name} is missing; set it with +{prefix}{name}=VALUE")
    return kind(**values, **given)
