"""Sharding experts over ranks, and the gradient norm of a model that is partly sharded."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moedist.checks import check_multiple
from moedist.experts.module import Experts, expert_layers


def expert_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters that `shard_experts` shards, whether or not it has been called."""
    return nn.ModuleList(expert_layers(model)).parameters()


def _check_shardable(layers: list[Experts], mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"mesh={mesh!r} must be a 1-D DeviceMesh, such as init_device_mesh('cuda', (world_size,))")
    if not layers:
        raise ValueError("model has no experts to shard; it must be or contain a moedist.MoE")
    for layer in layers:
        check_multiple("num_experts", layer.config.num_experts, mesh.size(), f"to be sharded over {mesh.size()} ranks")
        if isinstance(layer.down_proj, DTensor):
            raise ValueError("the experts are already sharded; call shard_experts once")
        if layer.down_proj.device.type not in (mesh.device_type, "meta"):
            raise ValueError(
                f"the experts are on {layer.down_proj.device} and the mesh on {mesh.device_type}; "
                f"call model.to({mesh.device_type!r}) first"
            )


def shard_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """Give each rank of a 1-D mesh an equal run of the experts of every layer in `model`, in place.

    Call it on all ranks, before making the optimizer. Expert parameters become DTensors of the global shape, with the
    first rank's values. After backward their gradient is that of the mean of the ranks' losses, which is what
    `DistributedDataParallel(model)` gives the other parameters; it leaves the experts alone.
    """
    layers = expert_layers(model)
    _check_shardable(layers, mesh)
    sharded = {
        whole: nn.Parameter(distribute_tensor(whole.detach(), mesh, [Shard(0)]), whole.requires_grad)
        for whole in expert_parameters(model)
    }
    for layer in layers:
        for name, whole in list(layer.named_parameters()):
            layer.register_parameter(name, sharded[whole])
    shards = set(sharded.values())
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in shards]
    names += [f"_orig_mod.{name}" for name in names]  # as DDP finds them in torch.compile(model)
    ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


def check_max_norm(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name}={value!r} must be a positive number; use inf for no clipping")


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Scale the gradients to a global 2-norm of at most `max_norm`, and return the norm that they had.

    Unlike torch's, it takes plain tensors, which count as replicated, beside DTensors. All ranks must call it.
    """
    check_max_norm("max_norm", max_norm)
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    # Gradients are summed together if the same process groups hold their shards.
    by_groups: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    for grad in (parameter.grad for parameter in parameters):
        if isinstance(grad, DTensor):
            if any(placement.is_partial() for placement in grad.placements):
                raise ValueError(f"a gradient has the placements {grad.placements}; reduce it before clipping")
            split = [dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate()]
            by_groups.setdefault(tuple(map(grad.device_mesh.get_group, split)), []).append(grad.to_local())
        elif grad is not None:
            by_groups.setdefault((), []).append(grad)
    total = torch.zeros((), dtype=torch.float32)
    for groups, grads in by_groups.items():
        squares = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).square().sum()
        for group in groups:
            dist.all_reduce(squares, group=group)
        total = total + squares
    norm = total.sqrt()
    for grads in by_groups.values():
        torch._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
