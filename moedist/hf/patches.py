"""Wrapping the public methods of PEFT and transformers that would freeze, drop or miss the experts' adapters.

Neither library has hooks for that. The wrappers are on the classes, since a trainer makes its `PeftModel` itself. They
change nothing for a model without our experts.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import nn

from moedist.experts.shared import all_expert_layers
from moedist.hf import adapter_format as files
from moedist.hf import compat
from moedist.hf.adapter_loading import read_adapter
from moedist.hf.adapter_parts import MERGED, REFERENCE, base_of, has_own_adapters, peft_adapter, places_in, standing_in
from moedist.hf.adapter_saving import check_savable, write_adapter
from moedist.hf.download import HUB_OPTIONS
from moedist.model.freezing import _refuse_to_save

Call = Callable[[], Any]


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def install() -> None:
    _patch_transformers()
    if sys.modules.get("peft"):
        _patch_peft()


def follow(model: nn.Module, configs: dict[str, Any] | None = None) -> None:
    """Bring the patches, and what the expert layers know of PEFT, up to date after a change to the model."""
    install()
    if sys.modules.get("peft"):
        from moedist.hf.peft_layers import link

        link(model, configs)
    for module in (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)):
        adapted = has_own_adapters(module)
        refuses = vars(module).get("save_pretrained") is _refuse_to_save
        if refuses and (adapted or configs or "peft_config" in vars(module)):
            del module.save_pretrained  # `_save_model` takes over
        if not adapted:
            vars(module).pop(MERGED, None)


def _wrap(owner: type, name: str, around: Callable[[Any, Call, dict[str, Any]], Any]) -> None:
    """If the object holds our experts, its method calls `around` with it, the original call, and its arguments."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, self, *args, **kwargs)
        if not all_expert_layers(self):
            return call()
        arguments = signature.bind(self, *args, **kwargs)
        arguments.apply_defaults()
        return around(self, call, arguments.arguments | arguments.arguments.get("kwargs", {}))

    setattr(owner, name, method)


@functools.cache
def _patch_transformers() -> None:
    _wrap(transformers.PreTrainedModel, "save_pretrained", _save_model)


@functools.cache
def _patch_peft() -> None:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    _wrap(BaseTuner, "inject_adapter", _inject)
    _wrap(BaseTuner, "merge_adapter", _merge)
    _wrap(BaseTuner, "merge_and_unload", _merge_and_unload)
    _wrap(BaseTuner, "unload", _unload)
    _wrap(PeftModel, "add_adapter", _add_adapter)
    _wrap(PeftModel, "save_pretrained", _save_peft_model)
    _wrap(PeftModel, "load_adapter", _load_adapter)


def _inject(tuner: Any, call: Call, given: dict[str, Any]) -> None:
    from moedist.hf.peft_layers import check_injection, keep_reference

    model, name, states = given["model"], given["adapter_name"], all_expert_layers(given["model"])
    own = [getattr(layer, each) for layer, state in states.items() for each in state.adapter_names]
    trained = [each for each in own if each.requires_grad]
    check_injection(model, name, tuner.peft_config[name], len(tuner.peft_config) == 1)
    with standing_in(model):
        call()
    for parameter in trained:
        parameter.requires_grad = True
    follow(model, tuner.peft_config)
    if name == REFERENCE:
        keep_reference(model)


def _add_adapter(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """Prompt tuning and its like inject nothing, but would freeze the experts' adapters too."""
    if has_own_adapters(model) and given["peft_config"].is_prompt_learning:
        files.check_options(given["peft_config"].to_dict(), f"PEFT's adapter {given['adapter_name']!r}")
    return call()


def _merge(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    from moedist.hf.peft_layers import check_merge

    check_merge(tuner.model, given["adapter_names"])
    return call()


def _merge_and_unload(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    """The experts keep their own adapters, so the model computes what it did."""
    model = _unload(tuner, functools.partial(_merge, tuner, call, given), given)
    if has_own_adapters(model):
        vars(base_of(model))[MERGED] = True
    return model


def _unload(tuner: Any, call: Call, _: dict[str, Any]) -> Any:
    from moedist.hf.peft_layers import unlink

    model = call()
    unlink(model)
    return model


def _save_model(model: Any, call: Call, given: dict[str, Any]) -> Any:
    """A model with adapters saves only those, as transformers has it for PEFT's."""
    state, places = given["state_dict"], places_in(model)
    names = [name for place in places for name in place.state.adapter_names]
    frozen = tuple(f"{place.path}.down_proj." for place in places if place.state.frozen)
    # Our own `save_pretrained` comes here with a state dict that has nothing of the experts.
    if state and not any(key.endswith(tuple(names)) or key.startswith(frozen) for key in state):
        return call()
    if not names:
        if frozen and not compat.saves_only_adapters(model) and "save_pretrained" not in vars(model):
            _refuse_to_save()
        with standing_in(model):
            return call()
    if given.get("push_to_hub"):
        raise ValueError("push_to_hub=True cannot go with the experts' adapters; save them, and upload the folder")
    check_savable(model)
    return write_adapter(model, Path(given["save_directory"]), peft_adapter(model), given["is_main_process"], state)


def _save_peft_model(model: Any, call: Call, given: dict[str, Any]) -> None:
    if not has_own_adapters(model):
        with standing_in(model):
            return call()
    base, folder = base_of(model), Path(given["save_directory"])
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
    from peft import PeftConfig

    base, name = base_of(model), given["adapter_name"]
    places = [place for place in places_in(base) if place.state.adapter]
    if name in model.peft_config and any(name == peft_adapter(base) or place.copy_for(name) for place in places):
        hub = {key: given[key] for key in (*HUB_OPTIONS, "subfolder") if given.get(key) is not None}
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
    with standing_in(model):
        return call()
