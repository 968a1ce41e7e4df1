"""`ExpertState`: what makes a module an expert layer, be it our `Experts` or one of another library."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from torch import Tensor, nn

from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.accumulation.gradient_sum import GradientSum
from moedist.experts.accumulation.weight_cache import WeightCache
from moedist.experts.adapters import NO_ADAPTERS, Adapters, AdapterSettings, LowRank
from moedist.experts.given import GivenRouting
from moedist.experts.identity import Identity
from moedist.experts.replicas import Reduction
from moedist.experts.weights import Mlp, Storage
from moedist.recipe import Recipe
from moedist.router.balance.load import Load
from moedist.runtime.recomputation import ModuleState
from moedist.runtime.shards import draw_like_linear_

ATTRIBUTE = "_moedist"
UNQUANTIZED_RECIPE = Recipe.named("bf16")
NO_EXPERTS = "it must be or contain a moedist.MoE, or have been through moedist.hf.convert"


class AdapterLibrary(Protocol):
    """Another library with adapters in the model. It may switch a layer's own, or bring terms in their place."""

    def choose(self, own: Adapters | None) -> Adapters | None: ...

    def check_joinable(self) -> None: ...


@dataclass
class ExpertState:
    """All that a layer has beside its parameters.

    storage: how the module lays out its matrices.
    given: the counts and the tape, if the router is not ours.
    unfused: an activation to run in place of the config's. It maps each row of the pre-activation by itself.
    weight_cache: set inside `reuse_weights` and `accumulate`.
    reduction: whether the sum of the gradients over the replicas is deferred, as under `no_sync`.
    frozen: whether the matrices are `FrozenWeight`s.
    gradient_sum: set inside `accumulate`.
    keeps_recipe: whether a frozen layer still computes in its config's recipe. If not, it quantizes no activation.
    adapter: set by `add_adapters`, with the parameters that `adapter_names` lists.
    identity: set by `shard_experts`.
    peft: set while PEFT has adapters anywhere in the model.
    gradient_divisor, ranks: what `shard_experts` was given, and the ranks of its mesh.
    """

    config: MoEConfig
    storage: Storage = field(default_factory=Storage)
    unfused: Callable[[Tensor], Tensor] | None = None
    weight_cache: WeightCache | None = None
    reduction: Reduction = field(default_factory=Reduction)
    frozen: bool = False
    given: GivenRouting = None  # type: ignore[assignment]
    gradient_sum: GradientSum | None = None
    keeps_recipe: bool = False
    adapter: AdapterSettings | None = None
    identity: Identity | None = None
    peft: AdapterLibrary | None = None
    gradient_divisor: float | None = None
    ranks: tuple[int, ...] = ()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()  # a pickle of version 0.1.0 has no `given`

    def __post_init__(self) -> None:
        self.given = self.given or GivenRouting(Load(self.config.num_experts))

    @property
    def names(self) -> tuple[str, ...]:
        return parameter_names(ACTIVATIONS[self.config.activation] == 2, self.config.mlp_bias)

    @property
    def adapter_names(self) -> tuple[str, ...]:
        """A and B of the up matrix, and then of the down one."""
        return tuple(f"{matrix}_lora_{part}" for matrix in self.names[:2] for part in "AB") if self.adapter else ()

    def adapters(self, layer: nn.Module) -> Adapters | None:
        """The terms that a forward of `layer` adds now, which are none while they are disabled. None if it has none."""
        own = self.own_adapters(layer)
        return own if self.peft is None else self.peft.choose(own)

    def own_adapters(self, layer: nn.Module) -> Adapters | None:
        """`adapters` as they would be without PEFT."""
        if self.adapter is None:
            return None
        if not self.adapter.enabled:
            return NO_ADAPTERS
        up_a, up_b, down_a, down_b = (getattr(layer, name) for name in self.adapter_names)
        scale = self.adapter.alpha / self.adapter.rank
        return Adapters(LowRank(up_a, up_b, scale), LowRank(down_a, down_b, scale))

    @property
    def recipe(self) -> Recipe:
        """The recipe that the layer computes in."""
        return UNQUANTIZED_RECIPE if self.frozen and not self.keeps_recipe else cast(Recipe, self.config.recipe)

    def for_recomputation(self, terms: Adapters | None = None) -> ModuleState:
        """What must be the same when a checkpoint repeats a forward of these experts, which adds these `terms`."""
        recipe = ("frozen " if self.frozen else "") + self.recipe._text
        block = "outside" if self.weight_cache is None else "inside"
        settings = {"recipe": recipe, "accumulate or reuse_weights block": block}
        values = {"bitmap from replay_routing": self.given.tape.imposed}
        return ModuleState(settings | {"use of adapters": "on" if any(terms or ()) else "off"}, values)


def parameter_names(gated: bool, biased: bool) -> tuple[str, ...]:
    """The names of an expert layer's parameters, in the order of `Mlp`'s fields."""
    up = "gate_up_proj" if gated else "up_proj"
    return (up, "down_proj", f"{up}_bias", "down_proj_bias") if biased else (up, "down_proj")


def state_of(layer: nn.Module) -> ExpertState:
    return getattr(layer, ATTRIBUTE)


def mlp_of(layer: nn.Module) -> Mlp:
    """The parameters, as they are stored."""
    return Mlp(*[getattr(layer, name) for name in state_of(layer).names])


def reset_adapters(layer: nn.Module, state: ExpertState) -> None:
    """Draw each A as `nn.Linear` would and clear each B, as PEFT does."""
    for name in state.adapter_names:
        (draw_like_linear_ if name.endswith("A") else nn.init.zeros_)(getattr(layer, name))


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
