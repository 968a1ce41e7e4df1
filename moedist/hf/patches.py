"""Wrapping the methods of PEFT and transformers that would freeze, drop or miss the experts' adapters or shards.

Neither library has hooks for that. The wrappers are on the classes, since a trainer makes its `PeftModel` itself. They
change nothing for a model without our experts.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from moedist.experts.shared import all_expert_layers
from moedist.experts.state import expert_layers, state_of
from moedist.hf import compat
from moedist.hf.adapters import files, stock_files
from moedist.hf.adapters import training as adapter_training
from moedist.hf.adapters.parts import (
    MERGED,
    ONE_AT_A_TIME,
    REFERENCE,
    base_of,
    has_own_adapters,
    has_peft_on_experts,
    standing_in,
)
from moedist.hf.registry import in_registry
from moedist.model.adapting import CHOSEN
from moedist.model.freezing import refuses_saving

Call = Callable[[], Any]


def install(trainer: bool = False) -> None:
    """Wrap the methods, unless that is done. The `Trainer` takes seconds to import, so it needs `trainer=True`."""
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
        # The refusal must outlast pickling only without a converted layer, which installs the patches again.
        converted = any(map(in_registry, expert_layers(module)))
        if refuses_saving(module) and (converted or adapted or configs or "peft_config" in vars(module)):
            del module.save_pretrained  # `stock_files.save_model` takes over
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
    _wrap(transformers.PreTrainedModel, "save_pretrained", stock_files.save_model)
    _wrap(transformers.PreTrainedModel, "load_adapter", stock_files.without_copies)
    _wrap(transformers.PreTrainedModel, "delete_adapter", _delete_adapter)
    _wrap(transformers.PreTrainedModel, "resize_token_embeddings", stock_files.resize)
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
    _wrap(PeftModel, "save_pretrained", stock_files.save_peft_model)
    _wrap(PeftModel, "load_adapter", stock_files.load_adapter)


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
    """Refuse prompt tuning and its like, which inject no layers but would freeze the experts' adapters."""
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
        raise ValueError(ONE_AT_A_TIME)
    return call()


def _beam_search(model: Any, call: Call, _: dict[str, Any]) -> Any:
    if any(state_of(layer).given.tape.recorded is not None for layer in expert_layers(model)):
        raise ValueError("record_routing cannot follow beam search, which reorders its rows; generate with num_beams=1")
    return call()


def _merge(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    from moedist.hf.adapters.peft_layers import check_merge

    check_merge(tuner.model, given["adapter_names"])
    return call()


def _merge_and_unload(tuner: Any, call: Call, given: dict[str, Any]) -> Any:
    """Merge only PEFT's adapters. The experts keep their own, so the model computes what it did."""
    model = _unload(tuner, functools.partial(_merge, tuner, call, given), given)
    if has_own_adapters(model):
        vars(base_of(model))[MERGED] = True
    return model


def _unload(tuner: Any, call: Call, _: dict[str, Any]) -> Any:
    from moedist.hf.adapters.peft_layers import unlink

    model = call()
    unlink(model)
    return model
