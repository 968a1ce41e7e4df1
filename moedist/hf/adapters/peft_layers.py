"""How an expert layer follows PEFT's switches, and computes PEFT's LoRA on its matrices apart from the weights.

This module imports PEFT, and is itself imported only once PEFT is in use.
"""

import copy
import warnings
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.experts.adapters import Adapters, LowRank
from moedist.experts.shared import all_expert_layers
from moedist.experts.state import ATTRIBUTE, state_of
from moedist.hf import compat
from moedist.hf.adapters import files
from moedist.hf.adapters.parts import ONE_AT_A_TIME, REFERENCE, has_own_adapters, places_in, stand_in, standing_in
from moedist.hf.checkpoint.names import paths_to
from moedist.quant.formats import UNQUANTIZED

SHARDED = "PEFT cannot adapt sharded experts; leave them out of its config, and call moedist.add_adapters"


class ParamWrapper(lora.ParamWrapper):
    """PEFT's wrapper for one matrix of our experts, which never forms W + B·A. PEFT looks for this class name."""

    def get_param(self) -> Any:
        held = super().get_param()
        return held if isinstance(held, Tensor) else stand_in(self.get_base_layer(), self.parameter_name, held.device)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None):
            raise ValueError(ONE_AT_A_TIME)
        if self.disable_adapters and self.merged:
            self.unmerge()
        return self.base_layer(x, *args, **kwargs)

    def term(self) -> LowRank | None:
        """Return the active adapters as one term, whose rank is the sum of theirs, or None if none is active."""
        layer = self.get_base_layer()
        if isinstance(next(layer.parameters()), DTensor):
            raise ValueError(SHARDED)
        if self.disable_adapters or self.merged:
            return None
        state = state_of(layer)
        interleaved = state.storage.interleaved and self.parameter_name == state.names[0]
        a, b = cast(Any, self.lora_A), cast(Any, self.lora_B)
        terms = [
            files.as_term(a[name].weight, b[name].weight, self.num_experts, self.scaling[name], interleaved)
            for name in self.active_adapters
            if name in a
        ]
        if len(terms) < 2:
            return terms[0] if terms else None
        return LowRank(torch.cat([each.a for each in terms], 1), torch.cat([t.b * t.scale for t in terms], 2), 1.0)


@dataclass(eq=False)
class Link:
    """What an expert layer knows of PEFT.

    layer: any of PEFT's layers in the model. PEFT and transformers switch all alike, so it shows what is active.
    owner: PEFT's adapter that the layer's own are a part of. They are off while another is active.
    wrappers: those of the up and the down matrix, if PEFT adapts them.
    reference: the layer's own parameters as they were when TRL's reference adapter was added.
    joined, merged: whether the layer has its own adapters, and whether it has lost some to a merge.
    """

    layer: Any
    configs: dict[str, Any]
    owner: str
    wrappers: list[ParamWrapper | None] = field(default_factory=list)
    reference: list[Tensor] = field(default_factory=list)
    joined: bool = False
    merged: bool = False

    def choose(self, own: Adapters | None) -> Adapters | None:
        if any(each is not None for each in self.wrappers):
            return Adapters(*[None if each is None else each.term() for each in self.wrappers])
        if own is None or own.up is None:
            return own
        active = () if self.layer.disable_adapters else self.layer.active_adapters
        if self.owner in active:
            return own
        if not self.reference or REFERENCE not in active:
            return Adapters()
        if self.reference[0].device != own.up.a.device:  # a trainer moves the model after it has added the reference
            self.reference = [each.to(own.up.a.device) for each in self.reference]
        up_a, up_b, down_a, down_b = self.reference
        return Adapters(LowRank(up_a, up_b, own.up.scale), LowRank(down_a, down_b, own.up.scale))

    def check_joinable(self) -> None:
        """Raise unless the layer can have its own adapters as a part of the owner."""
        if any(each is not None for each in self.wrappers):
            raise ValueError(
                "PEFT has adapted the experts already; train its adapters, or leave them out of its config"
            )
        if not self.layer.active_adapters:
            raise ValueError("PEFT has no active adapter for the experts' to join; add or activate one, or unload PEFT")
        if self.owner in self.configs:
            files.check_options(self.configs[self.owner].to_dict(), f"PEFT's adapter {self.owner!r}")


def link(model: nn.Module, configs: dict[str, Any] | None = None) -> None:
    """Give each expert layer a `Link` that is up to date, if PEFT has layers in the model."""
    configs = configs or next(
        (vars(each)["peft_config"] for each in model.modules() if "peft_config" in vars(each)), {}
    )
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    wrappers: dict[Any, Any] = {
        (each.get_base_layer(), each.parameter_name): each for each in layers if isinstance(each, lora.ParamWrapper)
    }
    for layer, state in all_expert_layers(model).items():
        if state.peft is None and layers:
            state.peft = Link(layers[0], configs, "")
        if not isinstance(own := state.peft, Link):
            continue
        own.configs = configs or own.configs
        if state.adapter is None:
            own.reference, own.merged = [], own.merged or own.joined
        own.joined = state.adapter is not None
        if state.adapter is None or not own.owner or (own.configs and own.owner not in own.configs):
            own.owner = next(iter(own.layer.active_adapters), own.owner)
        found: list[Any] = [wrappers.get((layer, name)) for name in state.names[:2]]
        if ATTRIBUTE in vars(layer) and any(each is not None for each in found):
            own.wrappers = found
            for wrapper in (each for each in found if each is not None):
                wrapper.__class__ = ParamWrapper


def unlink(model: nn.Module) -> None:
    for state in all_expert_layers(model).values():
        state.peft = None


def keep_reference(model: nn.Module) -> None:
    """Copy the experts' own adapters for TRL's reference adapter, since TRL copies only PEFT's parameters."""
    for layer, state in all_expert_layers(model).items():
        if isinstance(state.peft, Link) and state.peft.owner != REFERENCE:
            state.peft.reference = [getattr(layer, name).detach().clone() for name in state.adapter_names]


def check_injection(model: nn.Module, name: str, config: Any, first: bool) -> None:
    """Raise if the experts cannot go with a new adapter of PEFT's. `first` says that the model has no other."""
    if first and has_own_adapters(model):
        files.check_options(config.to_dict(), f"PEFT's adapter {name!r}")
    config = copy.deepcopy(config)
    with standing_in(model):
        compat.fuse_peft_targets(config, model)
    targets = getattr(config, "target_parameters", None)
    for place in places_in(model):
        path = files.without_wrappers(place.path)
        kept_whole = tuple(getattr(config, "modules_to_save", None) or ())
        if (place.state.frozen or place.state.adapter) and any(each.endswith(kept_whole) for each in paths_to(path)):
            raise ValueError(
                f"modules_to_save would copy {path}, which is frozen or has adapters; leave it out, and train the "
                "experts with moedist.add_adapters"
            )
        names = (
            [f"{each}.weight" for each in place.targets]
            if place.shared
            else [files.joined(path, each) for each in place.state.names]
        )
        if not (hit := next((each for each in names if files.is_target(each, targets)), None)):
            continue
        if place.state.adapter:
            raise ValueError(
                f"PEFT's config targets {hit}, which has adapters from moedist.add_adapters; target only other layers, "
                "such as q_proj and v_proj. To load a file into these adapters, call moedist.hf.load_adapters"
            )
        if place.shared:
            raise ValueError(f"PEFT cannot adapt {hit}; leave it out of its config, and call moedist.add_adapters")
        if isinstance(next(place.layer.parameters()), DTensor):
            raise ValueError(SHARDED)


def check_not_owner(model: nn.Module, names: list[str], action: str, advice: str) -> None:
    """Raise if the experts' own adapters are a part of one of PEFT's that have these names."""
    for place in places_in(model):
        if place.state.adapter and isinstance(own := place.state.peft, Link) and own.owner in names:
            raise ValueError(
                f"{place.path} has adapters that are a part of {own.owner!r}, which PEFT cannot {action}; {advice}"
            )


def check_merge(model: nn.Module, names: list[str] | None) -> None:
    """Raise if PEFT cannot merge these adapters, by default the active ones. Warn if a recipe would round them away."""
    rounded = []
    for place in places_in(model):
        if not isinstance(own := place.state.peft, Link):
            continue
        merged, path = names or own.layer.active_adapters, files.without_wrappers(place.path)
        if place.state.adapter and own.owner not in merged:
            raise ValueError(
                f"{path} has adapters that are a part of {own.owner!r}; merge that one, or call moedist.merge_adapters"
            )
        if any(name in each.lora_A for each in own.wrappers if each is not None for name in merged):
            if place.state.frozen:
                raise ValueError(
                    f"PEFT cannot merge into {path}, which is frozen; save the adapters, load them into a model "
                    "without PEFT with moedist.hf.load_adapters, and call moedist.merge_adapters"
                )
            rounded += [path] * (place.state.recipe.formats.weights != UNQUANTIZED)
    if rounded:
        warnings.warn(
            f"{rounded[0]} quantizes its weights, which rounds a small merged update away; call "
            "moedist.set_recipe(model, 'bf16'). Adapters from moedist.add_adapters go through moedist.merge_adapters, "
            "which reports the loss",
            stacklevel=4,
        )
