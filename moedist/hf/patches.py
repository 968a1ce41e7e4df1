"""Wrapping the methods of PEFT and transformers that would freeze, drop or miss the experts' adapters or shards.

Neither library has hooks for that. The wrappers are on the classes, since a trainer makes its `PeftModel` itself. They
change nothing for a model without our experts.
"""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import nn
from torch.distributed.tensor import DTensor

from moedist.experts.shared import all_expert_layers
from moedist.experts.state import expert_layers, state_of
from moedist.hf import compat
from moedist.hf.adapters import files
from moedist.hf.adapters import training as adapter_training
from moedist.hf.adapters.loading import read_adapter
from moedist.hf.adapters.parts import (
    CHANGED,
    MERGED,
    REFERENCE,
    base_of,
    has_own_adapters,
    has_peft_on_experts,
    note_changed,
    peft_adapter,
    places_in,
    plain_tensors,
    standing_in,
)
from moedist.hf.adapters.saving import check_complete, check_savable, write_adapter
from moedist.hf.checkpoint.download import HUB_OPTIONS
from moedist.hf.registry import in_registry
from moedist.model.adapting import CHOSEN
from moedist.model.freezing import _refuse_to_save
from moedist.parallel.frameworks import mesh_of

Call = Callable[[], Any]


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def install(trainer: bool = False) -> None:
    """`trainer` includes the `Trainer`, which takes seconds to import."""
    _patch_transformers()
    if trainer:
        _patch_trainer()
    if sys.modules.get("peft"):
        _patch_peft()


def follow(model: nn.Module, configs: dict[str, Any] | None = None) -> None:
    """Bring the patches, and what the expert layers know of PEFT, up to date after a change to the model."""
    install()
    if sys.modules.get("peft"):
        from moedist.hf.adapters.peft_layers import link

        link(model, configs)
    install(trainer=has_own_adapters(model) or any(map(in_registry, expert_layers(model))))
    for module in (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)):
        adapted = has_own_adapters(module)
        refuses = vars(module).get("save_pretrained") is _refuse_to_save
        # The refusal must outlast pickling only without a converted layer, which installs the patches again.
        converted = any(map(in_registry, expert_layers(module)))
        if refuses and (converted or adapted or configs or "peft_config" in vars(module)):
            del module.save_pretrained  # `_save_model` takes over
        if not adapted:
            vars(module).pop(MERGED, None)


def _wrap(owner: type, name: str, around: Callable[[Any, Call, dict[str, Any]], Any], keyword: str = "") -> None:
    """If the object holds our experts, its method calls `around` with it, the original call, and its arguments.

    keyword: an argument without which the call is left alone, and so costs no search for the experts.
    """
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, self, *args, **kwargs)
        model = self if isinstance(self, nn.Module) else getattr(self, "model", None)
        if (keyword and kwargs.get(keyword) is None) or not (isinstance(model, nn.Module) and all_expert_layers(model)):
            return call()
        arguments = signature.bind(self, *args, **kwargs)
        arguments.apply_defaults()
        return around(self, call, arguments.arguments | arguments.arguments.get("kwargs", {}))

    setattr(owner, name, method)


@functools.cache
def _patch_transformers() -> None:
    _wrap(transformers.PreTrainedModel, "save_pretrained", _save_model)
    _wrap(transformers.PreTrainedModel, "load_adapter", _without_copies)
    _wrap(transformers.PreTrainedModel, "delete_adapter", _delete_adapter)
    _wrap(transformers.PreTrainedModel, "resize_token_embeddings", _resize)
    _wrap(transformers.GenerationMixin, compat.BEAM_SEARCH, _beam_search)


@functools.cache
def _patch_trainer() -> None:
    from moedist.hf.trainers import reference, stock

    reference.install()
    _wrap(transformers.Trainer, "train", stock.train)
    _wrap(transformers.Trainer, compat.OPTIMIZER_LOAD, stock.load_optimizer)
    for name in compat.TRAINER_LOADS:
        _wrap(transformers.Trainer, name, adapter_training.resume)


@functools.cache
def _patch_peft() -> None:
    from peft import LoraModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    _wrap(BaseTuner, "inject_adapter", _inject)
    _wrap(BaseTuner, "merge_adapter", _merge)
    _wrap(BaseTuner, "merge_and_unload", _merge_and_unload)
    _wrap(BaseTuner, "unload", _unload)
    _wrap(BaseTuner, "delete_adapter", _delete_adapter)
    _wrap(LoraModel, "add_weighted_adapter", _add_weighted_adapter)
    _wrap(LoraModel, compat.MIXED_BATCH, _mixed_batch, keyword="adapter_names")
    _wrap(PeftModel, "add_adapter", _add_adapter)
    _wrap(PeftModel, "save_pretrained", _save_peft_model)
    _wrap(PeftModel, "load_adapter", _load_adapter)


def _inject(tuner: Any, call: Call, given: dict[str, Any]) -> None:
    from moedist.hf.adapters.peft_layers import check_injection, keep_reference

    model, name, states = given["model"], given["adapter_name"], all_expert_layers(given["model"])
    own = [getattr(layer, each) for layer, state in states.items() for each in state.adapter_names]
    chosen = [each for part in model.modules() if own and CHOSEN in vars(part) for each in part.parameters()]
    trained = {each for each in own + chosen if each.requires_grad}
    check_injection(model, name, tuner.peft_config[name], len(tuner.peft_config) == 1)
    with standing_in(model):
        call()
    for key, parameter in model.named_parameters():
        if parameter in trained and {"original_module", *tuner.peft_config}.isdisjoint(key.split(".")):
            parameter.requires_grad = True
    follow(model, tuner.peft_config)
    if name == REFERENCE:
        keep_reference(model)


def _add_adapter(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """Prompt tuning and its like inject nothing, but would freeze the experts' adapters too."""
    if has_own_adapters(model) and given["peft_config"].is_prompt_learning:
        files.check_options(given["peft_config"].to_dict(), f"PEFT's adapter {given['adapter_name']!r}")
    return call()


def _delete_adapter(model: Any, call: Call, given: dict[str, Any]) -> Any:
    from moedist.hf.adapters.peft_layers import check_not_owner

    names = given.get("adapter_names") or given.get("adapter_name") or []
    advice = "keep that adapter, or call moedist.merge_adapters first"
    check_not_owner(model, [names] if isinstance(names, str) else names, "delete", advice)
    return call()


def _add_weighted_adapter(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    from moedist.hf.adapters.peft_layers import check_not_owner

    advice = "save it, and load it into a new model with peft.PeftModel.from_pretrained"
    check_not_owner(tuner.model, given["adapters"], "combine with others", advice)
    return call()


def _mixed_batch(tuner: Any, call: Call, _: dict[str, Any]) -> Any:
    if has_own_adapters(tuner) or has_peft_on_experts(tuner):
        raise ValueError("the experts cannot take adapter_names; run one adapter at a time")
    return call()


def _without_copies(model: Any, call: Call, _: dict[str, Any]) -> Any:
    with standing_in(model):
        return call()


def _resize(model: Any, call: Call, _: dict[str, Any]) -> Any:
    """New rows are random, so the adapters fit only these."""
    before = {name: each.shape for name, each in plain_tensors(model).items()}
    result = call()
    note_changed(model, (name for name, each in plain_tensors(model).items() if each.shape != before.get(name)))
    return result


def _beam_search(model: Any, call: Call, _: dict[str, Any]) -> Any:
    if any(state_of(layer).given.tape.recorded is not None for layer in expert_layers(model)):
        raise ValueError("record_routing cannot follow beam search, which reorders its rows; generate with num_beams=1")
    return call()


def _merge(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    from moedist.hf.adapters.peft_layers import check_merge

    check_merge(tuner.model, given["adapter_names"])
    return call()


def _merge_and_unload(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    """The experts keep their own adapters, so the model computes what it did."""
    model = _unload(tuner, functools.partial(_merge, tuner, call, given), given)
    if has_own_adapters(model):
        vars(base_of(model))[MERGED] = True
    return model


def _unload(tuner: Any, call: Call, _: dict[str, Any]) -> Any:
    from moedist.hf.adapters.peft_layers import unlink

    model = call()
    unlink(model)
    return model


def _needs_our_save(model: nn.Module) -> bool:
    """Whether PEFT's save would miss something."""
    return has_own_adapters(model) or (has_peft_on_experts(model) and CHANGED in vars(model))


def _check_not_sharded(model: nn.Module, state: dict[str, Any] | None) -> None:
    """This does not communicate, since a script may save from its first rank alone."""
    if mesh_of(model) is not None and (state is None or any(isinstance(each, DTensor) for each in state.values())):
        raise ValueError(
            "transformers' save_pretrained cannot save sharded experts; on all ranks, call "
            "moedist.hf.save_pretrained(model, directory)"
        )


def _save_model(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """A model with adapters saves only those, as transformers has it for PEFT's."""
    state, places = given["state_dict"], places_in(model)
    if not (_needs_our_save(model) or compat.saves_only_adapters(model)):
        _check_not_sharded(model, state)
    names = [name for place in places for name in place.state.adapter_names]
    frozen = tuple(f"{place.path}.down_proj." for place in places if place.state.frozen)
    # Our own `save_pretrained` comes here with a state dict that has nothing of the experts.
    if state and not any(key.endswith(tuple(names)) or key.startswith(frozen) for key in state):
        return call()
    check_complete(model)
    if not _needs_our_save(model):
        if frozen and not compat.saves_only_adapters(model) and "save_pretrained" not in vars(model):
            _refuse_to_save()
        return _without_copies(model, call, given)
    if given.get("push_to_hub"):
        raise ValueError("push_to_hub=True cannot go with the experts' adapters; save them, and upload the folder")
    check_savable(model)
    return write_adapter(model, Path(given["save_directory"]), peft_adapter(model), given["is_main_process"], state)


def _save_peft_model(model: Any, call: Call, given: dict[str, Any]) -> None:
    base, folder = base_of(model), Path(given["save_directory"])
    check_complete(base)
    if not _needs_our_save(base):
        return _without_copies(model, call, given)
    names = list(model.peft_config) if given["selected_adapters"] is None else given["selected_adapters"]
    if unknown := [name for name in names if name not in model.peft_config]:
        raise ValueError(f"selected_adapters holds {unknown[0]!r}; the model has {', '.join(model.peft_config)}")
    if peft_adapter(base) is None:  # prompt tuning, with adapters that were added to the model inside it
        check_savable(model)
    for name in names:
        place = folder if name == "default" else folder / name
        writes, state = given["is_main_process"], given.get("state_dict")
        write_adapter(base, place, name, writes, state, given["save_embedding_layers"])
    if given["is_main_process"]:
        model.create_or_update_model_card(os.fspath(folder))


def _load_adapter(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """PEFT loads any file that has nothing for the experts' own adapters."""
    from peft import PeftConfig, load_peft_weights

    base, name = base_of(model), given["adapter_name"]
    places = [place for place in places_in(base) if place.state.adapter]
    hub = {key: given[key] for key in (*HUB_OPTIONS, "subfolder") if given.get(key) is not None}
    if name in model.peft_config and any(name == peft_adapter(base) or place.copy_for(name) for place in places):
        config = PeftConfig.from_pretrained(os.fspath(given["model_id"]), **hub)
        if any(
            files.is_target(each, getattr(config, "target_parameters", None)) for at in places for each in at.targets
        ):
            folder = Path(given["model_id"], hub.get("subfolder", ""))
            if not folder.is_dir():
                raise ValueError(f"{folder} holds adapters for the experts; download it, and pass that folder")
            read_adapter(model, folder, name)
            if not given["is_trainable"]:
                model.eval()
            return LoadResult([], [])
        warnings.warn(
            f"{given['model_id']} has nothing for the experts' adapters, so they stay as they are", stacklevel=3
        )
    result = _without_copies(model, call, given)
    if has_peft_on_experts(base):  # the file may be ours, with trained routers that PEFT loads and would not save
        stored = load_peft_weights(os.fspath(given["model_id"]), device="cpu", **hub)
        held = {files.without_wrappers(key) for key in plain_tensors(base)}
        note_changed(base, held & {files.without_wrappers(key.removeprefix(files.PREFIX)) for key in stored})
    return result
