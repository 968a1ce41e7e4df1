"""What transformers' `Trainer`, and so ours and TRL's, must do differently for the experts' adapters.

`hf/patches.py` and `hf/trainers/stock.py` put these functions around its methods.
"""

import warnings
from collections.abc import Callable
from typing import Any

import transformers
from torch.distributed.tensor import DTensor

from moedist.experts.shared import all_expert_layers
from moedist.hf.adapters.loading import load_adapters
from moedist.hf.adapters.parts import REFERENCE, base_of, has_own_adapters, has_peft_on_experts
from moedist.hf.adapters.saving import check_complete, check_savable
from moedist.runtime.shards import local_values
from moedist.runtime.wrappers import unwrapped


def saves_adapters(trainer: Any) -> bool:
    """Tell whether `save_adapters` writes the checkpoints. A `PeftModel` with only PEFT's adapters is left to PEFT."""
    model = trainer.model
    adapted = has_own_adapters(model) or (has_peft_on_experts(model) and _is_bare(model))
    return adapted and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def check_start(trainer: Any) -> None:
    """Raise before the first step if a checkpoint would refuse the adapters or lose them."""
    if trainer.args.save_strategy != "no":
        check_complete(base_of(trainer.model))
        if has_own_adapters(trainer.model):
            _check_checkpoints(trainer)
    _warn_of_reference(trainer)


def resume(trainer: Any, call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """Load a checkpoint's adapters into a bare model, since the stock class loads them only into a `PeftModel`."""
    if saves_adapters(trainer) and _is_bare(trainer.model):
        return load_adapters(trainer.model, given.get("resume_from_checkpoint") or trainer.state.best_model_checkpoint)
    return call()


def _is_bare(model: Any) -> bool:
    return isinstance(unwrapped(model), transformers.PreTrainedModel)


def _check_checkpoints(trainer: Any) -> None:
    model = trainer.model
    stock = type(trainer).save_model is transformers.Trainer.save_model
    in_peft_model = base_of(model) is not unwrapped(model)
    if trainer.is_fsdp_enabled and in_peft_model:
        raise ValueError(
            "a Trainer's FSDP checkpoints of a PeftModel hold only PEFT's adapters, and would lack those from "
            "moedist.add_adapters; use target_parameters in PEFT's config instead, or train without fsdp"
        )
    if stock and saves_adapters(trainer) and any(isinstance(each, DTensor) for each in model.parameters()):
        raise ValueError(f"{type(trainer).__name__} cannot save sharded adapters; use moedist.hf.Trainer")
    if not (stock and in_peft_model):  # a `PeftModel` writes a folder for each of its adapters
        check_savable(model)


def _warn_of_reference(trainer: Any) -> None:
    """Warn if DPO's or GRPO's reference, which should be the starting model, lacks the experts' trained adapters."""
    model, starts = trainer.model, not trainer.state.global_step
    if not (starts and hasattr(trainer, "ref_model") and getattr(trainer, "beta", None) and has_own_adapters(model)):
        return
    layers = all_expert_layers(model).items()
    if not any(local_values(getattr(layer, b)).any() for layer, state in layers for b in state.adapter_names[1::2]):
        return
    if trainer.ref_model is not None:
        if not has_own_adapters(trainer.ref_model):
            warnings.warn(
                "the experts' adapters have been trained, but this trainer's reference is a second model without "
                "them; derive the trainer's class from moedist.hf.TrainerMixin, which copies the model as it is now",
                stacklevel=5,
            )
    elif not _is_bare(model) and REFERENCE not in getattr(model, "peft_config", ()):
        warnings.warn(
            "the experts' adapters have been trained, but this trainer's reference is the model without any adapters. "
            "To compare with the model as it is now, wrap it with peft.get_peft_model(model, config), call "
            f"model.add_adapter({REFERENCE!r}, config), and give the trainer no peft_config",
            stacklevel=5,
        )
