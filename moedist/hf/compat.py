"""The private names of transformers that moedist needs. No other module uses one, and a test holds them to that.

Overrides of the private methods of transformers' `Trainer` have to stay in trainer.py.
"""

from typing import Any

from torch import Tensor, nn

# What `AutoConfig.from_pretrained` reports as unused although the caller did not pass it.
OWN_CONFIG_ARGUMENTS = {"name_or_path", "_from_auto", "_commit_hash"}


def apply_gate(experts: Any, z: Tensor) -> Tensor:
    """Apply a gated experts module's own activation to z."""
    return experts._apply_gate(z)


def set_experts_implementation(config: Any, name: str) -> None:
    """Set the experts function on one config. The public setter would change all of a model's layers and configs."""
    config._experts_implementation = name


def is_distributed(experts: nn.Module) -> bool:
    """Whether transformers has made the module expert-parallel or tensor-parallel, which may leave plain parameters."""
    return any(getattr(experts, flag, False) for flag in ("_is_expert_parallel", "_is_hooked"))


def model_class_for(given: Any, config: Any) -> Any:
    """The class that an auto class chooses for the config. Any other class is returned as it is."""
    return given._model_mapping[type(config)] if hasattr(given, "_model_mapping") else given


def forget_used_conversions(model: Any) -> None:
    """Clear the list of renamings that a load used, because a save would reverse only those."""
    model._weight_conversions = None
