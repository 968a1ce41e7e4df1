"""`ExpertState`: what makes a module an expert layer, be it our `Experts` or one of another library."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor, nn

from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.gradient_sum import GradientSum
from moedist.experts.replicas import Reduction
from moedist.experts.weight_cache import WeightCache
from moedist.experts.weights import Mlp, Storage
from moedist.recipe import Recipe
from moedist.runtime.recomputation import ModuleState

ATTRIBUTE = "_moedist"
NO_EXPERTS = "it must be or contain a moedist.MoE, or have been through moedist.hf.convert"


@dataclass
class ExpertState:
    """All that a layer has beside its parameters.

    unfused: an activation to run in place of the config's. It maps each row of the pre-activation by itself.
    weight_cache: set inside `reuse_weights` and `accumulate`.
    frozen: whether the matrices are `FrozenWeight`s.
    gradient_sum: set inside `accumulate`.
    """

    config: MoEConfig
    storage: Storage = field(default_factory=Storage)
    unfused: Callable[[Tensor], Tensor] | None = None
    weight_cache: WeightCache | None = None
    reduction: Reduction = field(default_factory=Reduction)
    frozen: bool = False
    gradient_sum: GradientSum | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return parameter_names(ACTIVATIONS[self.config.activation] == 2, self.config.mlp_bias)

    def for_recomputation(self) -> ModuleState:
        """What must be the same when a checkpoint repeats a forward of these experts."""
        recipe = "frozen" if self.frozen else cast(Recipe, self.config.recipe)._text
        block = "outside" if self.weight_cache is None else "inside"
        return ModuleState({"recipe": recipe, "accumulate or reuse_weights block": block}, {})


def parameter_names(gated: bool, biased: bool) -> tuple[str, ...]:
    """The names of an expert layer's parameters, in the order of `Mlp`'s fields."""
    up = "gate_up_proj" if gated else "up_proj"
    return (up, "down_proj", f"{up}_bias", "down_proj_bias") if biased else (up, "down_proj")


def state_of(layer: nn.Module) -> ExpertState:
    return getattr(layer, ATTRIBUTE)


def mlp_of(layer: nn.Module) -> Mlp:
    """The parameters, as they are stored."""
    return Mlp(*[getattr(layer, name) for name in state_of(layer).names])


def stored_tensors(layer: nn.Module, mlp: Mlp | None = None) -> list[Tensor]:
    """The parameters of a layer with this `mlp_of`, or of shared experts, whose `Mlp` is a copy of theirs."""
    if ATTRIBUTE in vars(layer):
        return [each for each in mlp or mlp_of(layer) if each is not None]
    return [each for part in layer.children() for each in (part.weight, part.bias) if isinstance(each, Tensor)]


def named_expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if ATTRIBUTE in vars(module)}


def expert_layers(model: nn.Module) -> list[nn.Module]:
    return list(named_expert_layers(model).values())


def check_not_frozen(model: nn.Module, advice: str) -> None:
    for name, layer in named_expert_layers(model).items():
        if state_of(layer).frozen:
            raise ValueError(f"{name or 'model'} is frozen; {advice}")


def expert_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters that `shard_experts` shards, whether or not it has been called."""
    return nn.ModuleList(expert_layers(model)).parameters()
