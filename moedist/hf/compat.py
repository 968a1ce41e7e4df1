"""The private names of transformers and PEFT that moedist needs. A test holds all other modules to using none.

Overrides of the private methods of transformers' `Trainer` have to stay in hf/trainer.py.
"""

from typing import Any

from torch import Tensor, nn
from transformers.models.auto.auto_factory import _get_model_class

# What `AutoConfig.from_pretrained` reports as unused although the caller did not pass it.
OWN_CONFIG_ARGUMENTS = {"name_or_path", "_from_auto", "_commit_hash"}
# The methods by which a `Trainer` resumes and loads the best model, and by which PEFT's LoRA takes `adapter_names`.
TRAINER_LOADS = ("_load_from_checkpoint", "_load_best_model")
MIXED_BATCH = "_enable_peft_forward_hooks"
OPTIMIZER_LOAD = "_load_optimizer_and_scheduler"
BEAM_SEARCH = "_beam_search"  # the method that `generate` calls for it
FROM_CONFIG = "_from_config"  # the class method that the auto classes' `from_config` calls
REFERENCE_HASH = "_precompute_model_hash"  # under which TRL's trainers cache the reference's log-probabilities


def apply_gate(experts: Any, z: Tensor) -> Tensor:
    """Apply a gated experts module's own activation to z."""
    return experts._apply_gate(z)


def set_experts_implementation(config: Any, name: str) -> None:
    """Set the experts function on one config. The public setter would change all of a model's layers and configs."""
    config._experts_implementation = name


def experts_implementation(config: Any) -> Any:
    return getattr(config, "_experts_implementation", None)


def restore_experts_implementation(config: Any, name: str | None) -> None:
    """Set it without reaching the configs inside this one."""
    config._experts_implementation_internal = name


def forget_trainers(model: nn.Module) -> None:
    """Remove from a model's copy what trainers have put on the original, such as a `forward` that calls it."""
    for name in ("forward", "_original_forward", "_is_accelerate_prepared"):
        vars(model).pop(name, None)


def is_distributed(experts: nn.Module) -> bool:
    """Tell whether transformers has made the module expert- or tensor-parallel, which may leave plain parameters."""
    return any(getattr(experts, flag, False) for flag in ("_is_expert_parallel", "_is_hooked"))


def is_auto_class(given: Any) -> bool:
    return hasattr(given, "_model_mapping")


def model_class_for(auto: Any, config: Any) -> Any:
    """Return the class that an auto class chooses for the config, or None."""
    return _get_model_class(config, auto._model_mapping) if type(config) in auto._model_mapping else None


def config_attribute(option: str) -> str:
    """Name the attribute of a config that an option of `from_pretrained` sets."""
    return f"_{option}" if option in ("attn_implementation", "experts_implementation") else option


def was_loaded(parameter: Tensor) -> bool:
    """Tell whether transformers took a parameter from a checkpoint. One that was drawn or copied has no such mark."""
    return getattr(parameter, "_is_hf_initialized", False)


def forget_used_conversions(model: Any) -> None:
    """Clear the list of renamings that a load used, because a save would reverse only those."""
    model._weight_conversions = None


def used_conversions(model: Any) -> list[Any]:
    """List the renamings and converters that transformers' load used, and that its save reverses."""
    return vars(model).get("_weight_conversions") or []


def saves_only_adapters(model: nn.Module) -> bool:
    """Tell whether the model has been through transformers' `add_adapter` or `load_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_adapters(model: Any) -> None:
    """Tell transformers that PEFT's layers have left the model."""
    vars(model).pop("_hf_peft_config_loaded", None)


def tuner_for(model: Any) -> Any:
    """Put PEFT's tuner around a model that has its layers already. The constructor would inject new ones."""
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    tuner: Any = object.__new__(PEFT_TYPE_TO_TUNER_MAPPING[next(iter(model.peft_config.values())).peft_type])
    nn.Module.__init__(tuner)
    tuner.model, tuner.peft_config = model, model.peft_config
    tuner.targeted_module_names = [name for name, each in model.named_modules() if hasattr(each, "base_layer")]
    return tuner


def fuse_peft_targets(config: Any, model: nn.Module) -> None:
    """Rewrite a config in place as PEFT does before it injects: single experts' layers become `target_parameters`."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    convert_peft_config_for_transformers(config, model, None)


def fuse_peft_tensors(config: Any, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and stack the tensors of an adapter file that has a layer for each expert, as PEFT's load does."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    return convert_peft_adapter_state_dict_for_transformers(model, config, tensors)
