"""Private names of process groups, collectives and DTensor."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor


def process_group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def device_of_group(group: dist.ProcessGroup) -> torch.device:
    """The group's accelerator, or the CPU if it is only for that."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator in group._device_types else torch.device("cpu")


def summed_over(group_name: str, tensor: Tensor) -> Tensor:
    """An all-reduce that takes its group by name, which compiled code can do too."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group_name))


def functional_all_to_all(
    rows: Tensor, receive: list[int], send: list[int], group: dist.ProcessGroup
) -> tuple[Tensor, bool]:
    """Start an all-to-all as an op with a result, and say if rows travel. A traced or a saved one sends none."""
    pending = torch._C._distributed_c10d._get_work_registry_size
    before = pending()
    return torch.ops._c10d_functional.all_to_all_single(rows, receive, send, group.group_name), pending() > before


def wait_for_collective(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def arrived(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of one of DTensor's collectives, which torch's own ops would wait for."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def tensor_parallel_groups(model: nn.Module) -> list[dist.ProcessGroup]:
    """The groups over which `parallelize_module` has placed parameters. FSDP puts its own dimensions before those."""
    planned = (module for module in model.modules() if getattr(module, "_distribute_module_applied", False))
    meshes = (each.device_mesh for module in planned for each in module.parameters() if isinstance(each, DTensor))
    return list(dict.fromkeys(mesh.get_group(mesh.ndim - 1) for mesh in meshes))


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's `to_local` without its autograd node. Any other tensor is returned as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placed_like(local: Tensor, whole: DTensor) -> DTensor:
    """`from_local` without its checks, for a tensor with the shape, strides and dtype of `whole`'s local one."""
    return DTensor(local, whole._spec, requires_grad=False)
