"""Noticing that PEFT or transformers holds a model with our experts. `hf/patches.py` does the rest.

That module is imported only then, so that `import moedist` needs neither library.
"""

import importlib
import sys

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from moedist.experts.shared import all_expert_layers

PATCHES = "moedist.hf.patches"
PEFT_WRAPPED = "base_layer"  # the attribute under which a layer of PEFT's holds the module that it adapts
# The attribute that holds the model, and a method to know the class by: for a tuner, and for a `PeftModel`.
HOLDERS = {"model": "inject_adapter", "base_model": "get_base_model"}


def is_transformers_model(module: nn.Module) -> bool:
    """Tell whether this is a `PreTrainedModel`, without importing transformers."""
    return hasattr(type(module), "base_model_prefix")


def follow(model: nn.Module) -> None:
    """Update the patches. Call this before and after the experts gain adapters, and after they are frozen."""
    libraries = any(is_transformers_model(each) or "peft_config" in vars(each) for each in model.modules())
    if libraries or any(state.peft for state in all_expert_layers(model).values()):
        importlib.import_module(PATCHES).follow(model)


def _notice_peft(holder: nn.Module, name: str, model: nn.Module | None) -> None:
    """Install the patches as one of PEFT's objects takes a model, which it does before it changes anything."""
    is_peft = name in HOLDERS and hasattr(type(holder), HOLDERS[name]) and sys.modules.get("peft")
    if is_peft and model is not None and all_expert_layers(model):
        importlib.import_module(PATCHES).install()


register_module_module_registration_hook(_notice_peft)
