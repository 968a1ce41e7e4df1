"""Making `DistributedDataParallel` leave sharded experts alone.

DDP's own list of names to ignore is read from the outermost module only, so any wrapper would hide it. Instead, a hook
of torch's shows us each module as DDP takes it: after it has read that list, and before it sends anything.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moedist.experts.divisor import note_ddp
from moedist.experts.state import expert_layers, state_of
from moedist.parallel import frameworks
from moedist.runtime import compat


@functools.cache
def install() -> None:
    register_module_module_registration_hook(_adopt)


def _adopt(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    layers = nn.ModuleList(expert_layers(model))
    shards = [parameter for parameter in layers.parameters() if isinstance(parameter, DTensor)]
    if not shards:
        return
    for shard in shards:
        _check_ranks(shard, wrapper.process_group)
    frameworks.check_under_ddp(model)
    note_ddp(expert_layers(model), wrapper)
    held = set[Tensor](shards)
    # DDP goes by both kinds of name. They differ if the model hides a part of its own, as `checkpoint_wrapper` does.
    for named in (model.named_parameters, functools.partial(nn.Module.named_parameters, model)):
        wrapper.parameters_to_ignore |= {name for name, p in named(remove_duplicate=False) if p in held}
    others = compat.leave_out_of_ddp(wrapper, held)
    if not any(parameter.requires_grad for parameter in others):
        raise ValueError("only sharded experts need gradients, and they reduce their own; leave out DDP")
    if replicated := [shard for shard in shards if shard.device_mesh.ndim == 2]:
        wrapper.register_forward_pre_hook(_follow_no_sync)
        with torch.no_grad():  # as DDP does for the other parameters
            for shard in replicated:
                dist.broadcast(shard.to_local(), group=shard.device_mesh.get_group(0), group_src=0)


def _check_ranks(shard: DTensor, group: dist.ProcessGroup) -> None:
    ours, theirs = sorted(shard.device_mesh.mesh.flatten().tolist()), sorted(dist.get_process_group_ranks(group))
    if shard.requires_grad and ours != theirs:
        raise ValueError(
            f"DDP averages over the ranks {theirs}, and the experts over {ours}; "
            "give shard_experts a (replicas, experts) mesh of all DDP's ranks"
        )


def _follow_no_sync(wrapper: Any, _: object) -> None:
    for layer in expert_layers(wrapper):
        state_of(layer).reduction.deferred = not wrapper.require_backward_grad_sync
