"""Private names of FSDP. A *group* is the set of parameters that it gathers and reduces together."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping

COMPOSED_MODULES = _module_state_mapping  # the modules that `fully_shard`, or another composable API, has taken


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP wraps the module or one of its parents, which cannot otherwise be found from the module."""
    return getattr(module, "_is_fsdp_managed_module", False)


def _is_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # it is not imported for a model without it
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def fsdp_modules() -> list[nn.Module]:
    return list(filter(_is_fsdp, COMPOSED_MODULES))


def own_fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that one `fully_shard` has made."""
    state = module._get_fsdp_state()
    own = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in own if group]


def fsdp_owners(group: Any, trained: bool = False) -> set[nn.Module]:
    """The modules whose parameters are in one of FSDP's groups, or only those whose `trained` ones are."""
    return {each._module_info.module for each in group.fsdp_params if each.sharded_param.requires_grad or not trained}


def fsdp_reduction(group: Any) -> tuple[list[dist.ProcessGroup], float | None]:
    """The ranks over which one of FSDP's groups sums, and its factor from `set_gradient_divide_factor`."""
    groups = (getattr(group.mesh_info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [each for each in groups if each is not None], group.gradient_divide_factor


def resharded(model: nn.Module) -> list[nn.Module]:
    """Make the model's `fully_shard` modules free what they have gathered, and return them.

    They then hold the sharded parameters, which are the ones that an optimizer has.
    """
    modules: list[Any] = list(filter(_is_fsdp, model.modules()))
    for module in modules:
        module.reshard()
    return modules


def fsdp_groups(model: nn.Module) -> dict[Tensor, Any]:
    """The group that reduces each parameter of the model's `fully_shard` modules. It reshards those first."""
    groups = (group for module in resharded(model) for group in own_fsdp_groups(module))
    return {each.sharded_param: group for group in groups for each in group.fsdp_params}


def fsdp_reshards_after_forward(module: nn.Module) -> bool:
    """Whether `fully_shard` has wrapped the module, whose parameters it frees between the forward and the backward."""
    return _is_fsdp(module) and any(group._reshard_after_forward for group in own_fsdp_groups(module))


def fsdp_needs_every_gradient(group: Any) -> bool:
    """Whether one of `fsdp_groups` is now set to keep sums between backwards, or to fill in missing gradients."""
    return not (group.reduce_grads and group.all_reduce_grads) or getattr(group, "reduce_scatter_unused_params", False)
