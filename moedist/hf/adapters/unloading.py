"""`merge_and_unload`: PEFT's method of that name, also for a model that has PEFT's layers and is no `PeftModel`."""

from typing import Any

from torch import nn

from moedist.hf import compat
from moedist.hf.adapters.parts import base_of
from moedist.runtime.wrappers import unwrapped


def merge_and_unload(model: nn.Module) -> Any:
    """Merge PEFT's active adapters into their layers, in place, and return the model without PEFT.

    `load_adapters` and transformers' `add_adapter` leave a model without this method. The experts keep their own
    adapters, for `moedist.merge_adapters`. A model without PEFT's adapters comes back as it is.
    """
    base = base_of(model)
    if not getattr(base, "peft_config", None):
        return base
    outer: Any = unwrapped(model)
    merged = (compat.tuner_for(base) if outer is base else outer).merge_and_unload()
    compat.forget_adapters(merged)
    return merged
