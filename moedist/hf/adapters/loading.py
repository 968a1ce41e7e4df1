"""`load_adapters`: a folder of PEFT's format, checked as a whole before the model changes."""

import copy
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moedist.experts.adapters import AdapterSettings, LowRank
from moedist.experts.state import NO_EXPERTS
from moedist.hf import compat
from moedist.hf.adapters import files
from moedist.hf.adapters.parts import (
    Place,
    base_of,
    note_changed,
    peft_adapter,
    peft_tensors,
    places_in,
    plain_modules,
    plain_tensors,
    standing_in,
    without_peft_wrappers,
)
from moedist.hf.checkpoint.names import USUAL_KINDS
from moedist.hf.checkpoint.tensor_files import Files, read_json
from moedist.model.adapting import attach, check_adaptable, matrix_shapes
from moedist.runtime.compat import is_managed_by_fsdp
from moedist.runtime.shards import held_by_rank, local_values

PER_EXPERT = re.compile(r"\.experts\.\d+\.")  # in files made with transformers 4, which had a module for each expert


class _Contents:
    """A folder's config, and the tensors that nothing has taken yet."""

    def __init__(self, folder: Path):
        if not (folder / files.CONFIG_FILE).is_file():
            raise ValueError(f"{folder} has no {files.CONFIG_FILE}; it must be a folder that holds adapters")
        self.folder, self.config = folder, read_json(folder / files.CONFIG_FILE)
        files.check_options(self.config, str(folder / files.CONFIG_FILE))
        files.check_targets(self.config, str(folder / files.CONFIG_FILE))
        stored = Files(folder, (files.WEIGHTS_FILE, files.PICKLED_WEIGHTS_FILE))
        self.tensors = {name.removeprefix(files.PREFIX): stored.read(name) for name in stored.names()}

    def take(self, key: str, shape: Sequence[int]) -> Tensor:
        if key not in self.tensors:
            raise self.misfit(f"{key} is missing")
        tensor = self.tensors.pop(key)
        if tensor.shape != tuple(shape):
            raise self.misfit(f"{key} has the shape {tuple(tensor.shape)}, where the model needs {tuple(shape)}")
        if "lora_" in key and not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise ValueError(f"{key} in {self.folder} holds values that are no finite floats; load an undamaged copy")
        return tensor

    def misfit(self, reason: str) -> ValueError:
        return ValueError(
            f"the adapters in {self.folder} do not fit: {reason}; load a file that was made for this model"
        )


def load_adapters(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Load a folder of PEFT's format, in place. A `ValueError` leaves the model as it was.

    Adapters that the model lacks are added, the experts' as `add_adapters` does and others by PEFT. Those that it has
    must all be in the file, with their ranks. Each rank takes its share of sharded ones.
    """
    base = base_of(model)
    if not places_in(base):
        raise ValueError(f"model has no experts to adapt; {NO_EXPERTS}")
    read_adapter(model, Path(folder), peft_adapter(base))


@torch.no_grad()
def read_adapter(outer: nn.Module, folder: Path, adapter: str | None) -> None:
    """Load into PEFT's adapter of this name, if the model has one, and the experts' adapters that go with it."""
    model, contents = base_of(outer), _Contents(folder)
    if any(PER_EXPERT.search(key) for key in contents.tensors):
        _fuse(model, contents)
    places, is_copy = without_peft_wrappers(places_in(model)), adapter != peft_adapter(model)
    found = [(place, *read) for place in places if (read := _take_experts(contents, place))]
    missing = {place.layer: settings for place, settings, _ in found if not place.state.adapter}
    if missing:
        check_adaptable(outer, {place.layer: place.state for place in places if place.layer in missing})
    new_config = None if adapter else _config_for_peft(contents, model, places)
    trial = model if new_config is None else _with_peft(_outline(outer, model), copy.deepcopy(new_config))
    values = _take_others(contents, trial, peft_adapter(trial) if new_config else adapter)
    if not found and not values:
        raise contents.misfit("it holds nothing")

    if new_config is not None:
        _with_peft(model, new_config)
    if missing:
        attach(model, missing)
    held = plain_tensors(model)
    pairs = [(held[name], value) for name, value in values.items()]
    for place, settings, tensors in found:
        own = [getattr(place.layer, name) for name in place.state.adapter_names]
        pairs += zip(place.copy_for(adapter) if is_copy else own, tensors, strict=True)
        if not is_copy and place.state.adapter:
            place.state.adapter.alpha = settings.alpha
    for parameter, value in pairs:
        local_values(parameter).copy_(value[held_by_rank(parameter)])
    names = set(getattr(model, "peft_config", ()))
    note_changed(model, (name for name in values if names.isdisjoint(name.split("."))))


def _take_experts(contents: _Contents, place: Place) -> tuple[AdapterSettings, list[Tensor]] | None:
    """Return the settings and the unsharded parameters that give the layer the file's adapters, or None.

    A layer has one rank and one scale. So a smaller term is padded with zeros, which get no gradient, and B takes any
    difference in scale.
    """
    own, config = place.state.adapter, contents.config
    if place.shared:
        targets = [name for name in place.targets if contents.tensors.keys() & place.keys([name])[0]]
    else:
        targets = [name for name in place.targets if files.is_target(name, config.get("target_parameters"))]
    if not targets:
        if own:
            raise contents.misfit(f"{place.path} has adapters, and the file has none for it")
        return None
    (experts, rows, hidden), down = matrix_shapes(place.layer, place.state)
    parts = len(place.targets) - 1
    shapes = dict(zip(place.targets, [(experts, rows // parts, hidden)] * parts + [down], strict=True))
    terms = {name: LowRank(torch.zeros(e, 0, k), torch.zeros(e, n, 0), 1) for name, (e, n, k) in shapes.items()}
    for name, (a_key, b_key) in zip(targets, place.keys(targets), strict=True):
        (rank, scale), (_, n, k) = files.rank_and_scale(config, name), shapes[name]
        a, b = contents.take(a_key, (experts * rank, k)).float(), contents.take(b_key, (n, experts * rank)).float()
        interleaved = place.state.storage.interleaved and name == place.targets[0]
        terms[name] = files.as_term(a, b, experts, scale, interleaved)
    if any(each.is_meta for each in place.layer.parameters()):
        raise ValueError(f"{place.path} is on the meta device; load the model's weights first")
    widest = max(terms.values(), key=lambda term: term.a.shape[1])
    scale = widest.scale or 1
    *ups, last = [(term.a, term.b * (term.scale / scale)) for term in terms.values()]
    pairs = [_side_by_side(ups), last]
    rank = max(a.shape[1] for a, _ in pairs)
    if own and own.rank != rank:
        raise contents.misfit(f"{place.path} has adapters of the rank {own.rank}, and the file's have {rank}")
    alpha = own.alpha if own and math.isclose(own.alpha, scale * rank) else scale * rank
    padded = [(F.pad(a, (0, 0, 0, rank - a.shape[1])), F.pad(b, (0, rank - a.shape[1]))) for a, b in pairs]
    return AdapterSettings(rank, alpha), [each for pair in padded for each in pair]


def _side_by_side(terms: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the adapters of shared experts' gate and up layers. If their As differ, the ranks add up."""
    (first_a, first_b), (last_a, last_b) = terms[0], terms[-1]
    if len(terms) == 1 or torch.equal(first_a, last_a):
        return first_a, first_b if len(terms) == 1 else torch.cat([first_b, last_b], 1)
    return torch.cat([first_a, last_a], 1), torch.block_diag(first_b[0], last_b[0])[None]


def _take_others(contents: _Contents, model: Any, adapter: str | None) -> dict[str, Tensor]:
    """Take all remaining tensors, by the model's names for them: PEFT's, and parameters that were trained whole."""
    held = plain_tensors(model)
    names = peft_tensors(model, adapter) if adapter else {}
    plain = {files.without_wrappers(name): name for name in held}
    for key in sorted(contents.tensors.keys() - names.keys()):
        if (name := plain.get(files.without_wrappers(key))) is None:
            raise contents.misfit(f"the model has no place for {key}")
        names[key] = name
    values = {name: contents.take(key, held[name].shape) for key, name in names.items()}
    for path, module in plain_modules(model).items() if adapter else ():
        if isinstance(scales := getattr(module, "scaling", None), dict) and adapter in scales:
            name = files.joined(files.without_wrappers(path), getattr(module, "parameter_name", ""))
            if not math.isclose(scale := files.rank_and_scale(contents.config, name)[1], scales[adapter]):
                raise contents.misfit(f"PEFT scales {name} by {scales[adapter]}, and the file by {scale}")
    return values


def _peft_config(contents: _Contents, **changes: Any) -> Any:
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{contents.folder} holds more than stacked adapters for this model's experts; install peft")
    from peft import LoraConfig

    return LoraConfig.from_peft_type(**contents.config | {"inference_mode": False, "init_lora_weights": True} | changes)


def _fuse(model: Any, contents: _Contents) -> None:
    """Let PEFT stack a file that has a layer for each expert."""
    config = _peft_config(contents)
    with standing_in(model):
        compat.fuse_peft_targets(config, model)
    try:
        fused = compat.fuse_peft_tensors(config, model, {files.PREFIX + key: t for key, t in contents.tensors.items()})
    except (RuntimeError, ValueError) as error:
        raise contents.misfit(f"PEFT cannot stack its experts ({error})") from None
    contents.tensors = {key.removeprefix(files.PREFIX): tensor for key, tensor in fused.items()}
    contents.config = {key: sorted(each) if isinstance(each, set) else each for key, each in config.to_dict().items()}


def _config_for_peft(contents: _Contents, model: nn.Module, places: list[Place]) -> Any:
    """Return the file's config without what it says of the experts, or None if PEFT then has nothing to adapt."""
    config, ours = contents.config, [name for place in places for name in place.targets]
    others = [name for name in plain_modules(model) if name not in ours]
    parameters = [
        each
        for each in config.get("target_parameters") or ()
        if not any(files.is_target(name, [each]) for name in ours)
    ]
    modules = config.get("target_modules") or []
    if isinstance(modules, str):
        modules = modules if any(files.is_target(name, modules) for name in others) or modules == "all-linear" else []
    else:
        modules = [each for each in modules if any(files.is_target(name, [each]) for name in others)]
    if not (modules or parameters):
        return None
    patterns = {
        key: {each: value for each, value in (config.get(key) or {}).items() if each not in ours}
        for key in ("rank_pattern", "alpha_pattern")
    }
    made = _peft_config(contents, target_modules=modules, target_parameters=parameters or None, **patterns)
    # If PEFT saw a name such as "gate_proj", it would adapt the routed experts too.
    if modules and modules != "all-linear":
        from peft.tuners.tuners_utils import check_target_module_exists

        names = [name for name in others if name and check_target_module_exists(made, name)]
        if any(files.is_target(name, USUAL_KINDS) for name in names):
            made.target_modules, made.layers_to_transform, made.layers_pattern = set(names), None, None
    return made


def _outline(outer: nn.Module, model: nn.Module) -> nn.Module:
    """Copy the model to the meta device, where PEFT can be tried without harm."""
    if any(
        is_managed_by_fsdp(each) or isinstance(each, nn.parallel.DistributedDataParallel) for each in outer.modules()
    ):
        raise ValueError("the file adds PEFT's layers to a model that DDP or FSDP holds already; load it before those")
    memo: dict[int, Any] = {id(each): each for each in vars(model).values() if not isinstance(each, (dict, list, set))}
    for each in (*model.parameters(), *model.buffers()):
        empty = torch.empty(each.shape, dtype=each.dtype, device="meta")
        memo[id(each)] = nn.Parameter(empty, False) if isinstance(each, nn.Parameter) else empty
    return copy.deepcopy(model, memo)


def _with_peft(model: Any, config: Any) -> Any:
    """Add PEFT's layers in place, in float32. A model of transformers can then switch and save them."""
    from peft import inject_adapter_in_model
    from peft.functional import cast_adapter_dtype

    if hasattr(model, "add_adapter"):
        model.add_adapter(config)
    else:
        inject_adapter_in_model(config, model)
    cast_adapter_dtype(model, "default")
    return model
