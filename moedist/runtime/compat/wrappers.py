"""Private names of what wraps a model: DDP, compiling, activation checkpointing, Accelerate and Lightning."""

import contextlib
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

# The attributes under which `torch.compile`, activation checkpointing and FSDP hold the module that they wrap.
COMPILED_MODULE, CHECKPOINTED_MODULE = "_orig_mod", "_checkpoint_wrapped_module"
WRAPPED_MODULES = {COMPILED_MODULE, CHECKPOINTED_MODULE, "_fsdp_wrapped_module"}


def with_parameters(module: nn.Module, tensors: dict[str, Tensor]) -> contextlib.AbstractContextManager[None]:
    """What `torch.func.functional_call` does around its call."""
    return _reparametrize_module(module, tensors, tie_weights=True)


def ddp_averages(wrapper: Any) -> bool:
    """Whether a `DistributedDataParallel` has no communication hook but torch's own."""
    return all(getattr(hook, "__module__", "").startswith("torch.") for hook, _ in wrapper._comm_hooks)


def in_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def leave_out_of_ddp(wrapper: Any, parameters: set[Tensor]) -> list[Tensor]:
    """Take parameters from a `DistributedDataParallel` that is being built, and return those that it still has."""
    wrapper._module_parameters = [each for each in wrapper._module_parameters if each not in parameters]
    return wrapper._module_parameters


def lightning_trainer(module: nn.Module) -> Any:
    """The `Trainer` of a `LightningModule`, or None. The public property raises without one, or gives Fabric's shim."""
    return getattr(module, "_trainer", None)


def prepared_models(accelerator: Any) -> list[nn.Module]:
    """The models that an `Accelerator` has prepared, and so would save."""
    return accelerator._models


def is_offloaded(module: nn.Module) -> bool:
    """Whether Accelerate loads the module's parameters for each forward."""
    return hasattr(module, "_hf_hook") and any(parameter.is_meta for parameter in module.parameters())
