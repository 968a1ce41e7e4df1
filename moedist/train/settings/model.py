"""The settings of each kind of model: the built-in one, one of transformers, and a user's own."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from moedist.config import LOSSES, BalanceConfig, ExchangeConfig, MoEConfig
from moedist.experts.backends.choice import check_frozen_recipe
from moedist.recipe import Recipe
from moedist.runtime.checks import check_choice, check_integer, check_multiple, check_number
from moedist.train.settings.fields import VERBATIM, Target, absolute, check_optional


@dataclass(frozen=True, kw_only=True)
class LayerSettings(MoEConfig):
    """What the models that are made of `MoE` layers have in common."""

    bf16_layers: list[int] = field(default_factory=list)
    gate: Target = Target()  # noqa: RUF009, since a pickle of 0.1.0 finds it on the class

    trains_experts: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.gate.check_target("model.gate")

    @property
    def layer(self) -> MoEConfig:
        """The layer's own fields, without the trainer's."""
        return MoEConfig(**{each.name: getattr(self, each.name) for each in fields(MoEConfig)})


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LayerSettings):
    num_layers: int
    num_heads: int
    num_kv_heads: int | None = None
    head_size: int | None = None
    conv_width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("model.num_layers", self.num_layers)
        check_integer("model.num_heads", self.num_heads)
        check_optional("model.", self, "num_kv_heads", "head_size", "conv_width")
        heads = self.num_heads
        if self.head_size:
            check_multiple("model.head_size", self.head_size, 2, "for rotary positions")
        else:
            check_multiple("model.hidden_size", self.hidden_size, 2 * heads, f"for {heads} rotary heads")
        if self.num_kv_heads:
            check_multiple("model.num_heads", heads, self.num_kv_heads, f"for num_kv_heads={self.num_kv_heads}")
        for layer in self.bf16_layers:
            check_integer("model.bf16_layers", layer, -self.num_layers, self.num_layers - 1)


@dataclass(frozen=True, kw_only=True)
class CustomModelSettings(LayerSettings, Target):
    preset: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._target_:
            raise ValueError("model=custom needs model._target_, the dotted path of your class, such as my.Model")


@dataclass(frozen=True, kw_only=True)
class HfModelSettings:
    """A model of transformers. A folder's path is made absolute, so that a run can be resumed from any directory.

    config: fields to replace in its config.json.
    own_aux_loss: without `balance.aux_loss`, take the auxiliary loss that the config asks for. The trainer replaces
        None by whether `balance` was left to `auto`.
    """

    preset: ClassVar[str] = "hf"

    name: str | None = field(default=None, metadata=VERBATIM)
    pretrained: bool = True
    config: dict[str, Any] | None = None
    frozen: bool = False
    adapter_rank: int | None = None
    adapter_alpha: float | None = None
    dtype: str = "float32"
    own_aux_loss: bool | None = None
    bf16_layers: list[int] = field(default_factory=list)
    recipe: Recipe = field(default_factory=Recipe)
    balance: BalanceConfig = field(default_factory=BalanceConfig)
    exchange: ExchangeConfig = field(default_factory=ExchangeConfig)

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("model=hf needs model.name, a model's name on the Hugging Face Hub or a folder")
        if os.path.exists(absolute(self.name)):
            object.__setattr__(self, "name", absolute(self.name))
        for name in ("pretrained", "frozen"):
            check_choice(f"model.{name}", getattr(self, name), (False, True))
        check_choice("model.own_aux_loss", self.own_aux_loss, (None, False, True))
        check_choice("model.dtype", self.dtype, ("float32", "bfloat16"))
        for layer in self.bf16_layers:
            check_integer("model.bf16_layers", layer, -(2**31))
        self._check_tuning()
        for name in (*LOSSES[1:], "capacity_factor"):
            if value := getattr(self.balance, name):
                raise ValueError(
                    f"balance.{name}={value} needs moedist's router, and model=hf keeps the model's own; "
                    "use balance.aux_loss or balance.bias_update_rate"
                )

    def _check_tuning(self) -> None:
        check_optional("model.", self, "adapter_rank")
        if self.adapter_alpha is not None:
            check_number("model.adapter_alpha", self.adapter_alpha, low=1e-6)
            if not self.adapter_rank:
                raise ValueError(f"model.adapter_alpha={self.adapter_alpha} needs model.adapter_rank")
        if not self.pretrained and not self.trains_experts:
            key = "model.frozen=true" if self.frozen else f"model.adapter_rank={self.adapter_rank}"
            raise ValueError(f"{key} would keep the experts as they were drawn; it needs model.pretrained=true")
        if self.dtype != "float32" and not self.adapter_rank:
            raise ValueError(
                f"model.dtype={self.dtype} needs model.adapter_rank, since weights in 16 bits would lose most updates"
            )
        if self.frozen:
            check_frozen_recipe(self.recipe)

    @property
    def trains_experts(self) -> bool:
        return not self.frozen and not self.adapter_rank


AnyModelSettings = ModelSettings | HfModelSettings | CustomModelSettings
