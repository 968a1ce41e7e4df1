"""The parts of a model that an adapter file speaks of, under the names that it has for them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moedist.experts.shared import SharedExperts, all_expert_layers
from moedist.experts.state import ExpertState, expert_layers, named_expert_layers, state_of
from moedist.hf.adapters.files import PARTS, joined, stems, without_wrappers
from moedist.model.adapting import matrix_shapes
from moedist.model.freezing import PROJECTIONS
from moedist.model.other_libraries import PEFT_WRAPPED
from moedist.runtime.checks import check_model
from moedist.runtime.compat import COMPILED_MODULE, WRAPPED_MODULES
from moedist.runtime.wrappers import plain_name, plain_path, unwrapped

CHANGED = "_moedist_changed"  # names the parameters that differ from the base model's, which a save must hold
MERGED = "_moedist_merged_by_peft"  # set once PEFT has merged its own adapters, and the experts' remain
REFERENCE = "ref"  # the adapter that TRL adds as a copy of the trained one
ONE_AT_A_TIME = "the experts cannot take adapter_names; run one adapter at a time"


class Place(NamedTuple):
    """An expert layer, at `path` in the model."""

    path: str
    layer: nn.Module
    state: ExpertState

    @property
    def shared(self) -> bool:
        return isinstance(self.layer, SharedExperts)

    @property
    def targets(self) -> list[str]:
        """The names that a config has for the matrices: parameters of routed experts, and layers of shared ones."""
        projections = PROJECTIONS if self.state.names[0] == "gate_up_proj" else PROJECTIONS[1:]
        return [joined(self.path, name) for name in (projections if self.shared else self.state.names[:2])]

    def keys(self, targets: list[str]) -> list[list[str]]:
        """List a file's names for A and B of each of the `targets`, which must be all that it adapts in this layer."""
        starts = targets if self.shared else stems(self.path, len(targets))
        return [[joined(start, part) for part in PARTS] for start in starts]

    def copy_for(self, adapter: str | None) -> list[Tensor]:
        """Return the copy of the layer's own adapters that it uses under this adapter of PEFT's. It may be empty."""
        link: Any = self.state.peft
        return link.reference if self.state.adapter and link and adapter == REFERENCE else []


def base_of(model: nn.Module) -> Any:
    """Return the model inside DDP, `torch.compile` and PEFT's `PeftModel`."""
    check_model(model)
    inner: Any = unwrapped(model, nn.DataParallel)
    return unwrapped(inner.get_base_model()) if hasattr(type(inner), "get_base_model") else inner


def has_own_adapters(model: nn.Module) -> bool:
    return any(state.adapter for state in all_expert_layers(model).values())


def has_peft_on_experts(model: nn.Module) -> bool:
    return any(name.endswith(PEFT_WRAPPED) for name in named_expert_layers(model))


def note_changed(model: nn.Module, names: Iterable[str]) -> None:
    """Make saves of the model's adapters hold these parameters whole, also if they require no gradient."""
    if plain := {without_wrappers(name) for name in names}:
        vars(model).setdefault(CHANGED, set()).update(plain)


def plain_modules(model: nn.Module) -> dict[str, Any]:
    """Map the names without wrappers to the modules. A wrapper and its module share a name, and the module gets it."""
    return {".".join(plain_path(model, name.split("."))): module for name, module in model.named_modules()}


def places_in(model: nn.Module) -> list[Place]:
    states = all_expert_layers(model)
    return [Place(path, module, states[module]) for path, module in plain_modules(model).items() if module in states]


def without_peft_wrappers(places: list[Place]) -> list[Place]:
    return [place for place in places if PEFT_WRAPPED not in place.path.split(".")]


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Map the names without wrappers to the parameters and buffers. Under FSDP they are the sharded ones."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {
        joined(path, plain_name(name)): tensor
        for path, module in plain_modules(model).items()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    }


def stand_in(layer: nn.Module, name: str, device: torch.device) -> nn.Parameter:
    """Make a parameter without memory, in the shape that this matrix would have if it were not frozen."""
    state = state_of(layer)
    matrix = torch.zeros((), device=device).expand(matrix_shapes(layer, state)[state.names.index(name)])
    return nn.Parameter(matrix.mT if state.storage.transposed else matrix, False)


@contextlib.contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    """In this block frozen routed experts have a `stand_in` for each matrix, and cannot run.

    PEFT targets only parameters. It also takes whole state dicts, which would copy every frozen weight.
    """
    frozen = [layer for layer in expert_layers(model) if state_of(layer).frozen]
    weights = {(layer, name): getattr(layer, name) for layer in frozen for name in state_of(layer).names[:2]}
    weights = {key: weight for key, weight in weights.items() if isinstance(weight, nn.Module)}  # blocks may nest

    def put(layer: nn.Module, name: str, value: Any) -> None:
        delattr(layer, name)
        setattr(layer, name, value)

    try:
        for (layer, name), weight in weights.items():
            put(layer, name, stand_in(layer, name, weight.device))
        yield
    finally:
        for (layer, name), weight in weights.items():
            put(layer, name, weight)


def peft_adapter(model: nn.Module) -> str | None:
    """Name the adapter of PEFT's that goes into one file with the experts', or return None if there is none."""
    configs = getattr(model, "peft_config", None)
    links: list[Any] = [
        (state.adapter is None, state.peft) for state in all_expert_layers(model).values() if state.peft
    ]
    if not configs:
        return None
    without_own, link = min(links, key=lambda each: each[0], default=(True, None))
    name = link and (next(iter(link.layer.active_adapters), None) if without_own else link.owner)
    return name if name in configs else next(iter(configs))


def peft_tensors(model: Any, adapter: str, embeddings: bool | str = False) -> dict[str, str]:
    """Map each name in PEFT's own file for this adapter to the name of that tensor in `plain_tensors`."""
    from peft import get_peft_model_state_dict

    # PEFT picks and renames a state dict's entries, which we know again by their identity.
    names = {torch.empty(each.shape, device="meta"): name for name, each in plain_tensors(model).items()}
    # It looks for names with all their wrappers, or from 0.22 on with only that of a compiled part. It gets both.
    wrapped = {plain_name(name): name for name, _ in model.named_parameters()}
    paths = {each: wrapped.get(name, name) for each, name in names.items()}
    state = {key: each for each, path in paths.items() for key in (path, _with_only_compiling(path))}
    stored = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)  # type: ignore[arg-type]
    return {plain_name(key): names[each] for key, each in stored.items()}


def _with_only_compiling(path: str) -> str:
    return ".".join(part for part in path.split(".") if part == COMPILED_MODULE or part not in WRAPPED_MODULES)
