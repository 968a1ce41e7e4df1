"""A rank's share of a parameter that may be a DTensor, found without any communication."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.runtime import compat

SAVE_SHARDS = (
    "save with torch.distributed.checkpoint, or torch.save what its get_model_state_dict gives with "
    "StateDictOptions(full_state_dict=True)"
)


def held_by_rank(parameter: Tensor) -> tuple[slice, ...]:
    """Return the slices of the whole parameter that this rank holds."""
    if not isinstance(parameter, DTensor):
        return tuple(slice(0, size) for size in parameter.shape)
    shape, offset = compat.local_shape_and_offset(parameter.shape, parameter.device_mesh, parameter.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def local_values(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a tensor, outside autograd. Writing to it changes the tensor."""
    return compat.local_tensor(tensor).detach()


def like_parameter(local: Tensor, parameter: DTensor, placements: tuple | None = None) -> DTensor:
    """Wrap this rank's values as a DTensor of the parameter's shape and mesh, and by default its placements."""
    mesh, placements = parameter.device_mesh, placements or parameter.placements
    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=parameter.stride())


def sharded_like(local: Tensor, whole: Tensor) -> Tensor:
    """Wrap this rank's part of a stack as a DTensor that is sharded along dim 0 like `whole`, if that is one."""
    if not isinstance(whole, DTensor):
        return local
    shape = torch.Size((whole.shape[0], *local.shape[1:]))
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local, whole.device_mesh, whole.placements, shape=shape, stride=stride)


def check_own(name: str, shard: DTensor) -> None:
    """Raise if another rank has pickled the tensor. It then has that rank's values, and its mesh that coordinate."""
    mesh, coordinate = shard.device_mesh, shard.device_mesh.get_coordinate()
    if not dist.is_initialized() or (coordinate is not None and mesh.mesh[tuple(coordinate)] != dist.get_rank()):
        raise ValueError(f"{name} is another rank's shard; {SAVE_SHARDS}")


def share_of(name: str, stored: Tensor, parameter: DTensor) -> DTensor:
    """Return this rank's share of a stored value. From a whole tensor it is copied, so the whole can be freed."""
    if isinstance(stored, DTensor):  # after torch.load, its mesh has the coordinate of the rank that saved it
        if held_by_rank(stored) != held_by_rank(parameter):
            raise ValueError(f"the state dict's {name} is another rank's shard; {SAVE_SHARDS}")
        elsewhere = stored.device_mesh.get_coordinate() != parameter.device_mesh.get_coordinate()
        of_replica = elsewhere and stored.placements == parameter.placements  # the right values, but not our groups
        return like_parameter(local_values(stored), parameter) if of_replica else stored
    local = stored.detach()[held_by_rank(parameter)]
    device = "meta" if stored.is_meta else parameter.device_mesh.device_type
    return like_parameter(local.to(device, copy=True, memory_format=torch.contiguous_format), parameter)


@torch.no_grad()
def draw_like_linear_(weight: Tensor) -> None:
    """Fill a matrix or a stack as `nn.Linear` would, with values that do not depend on how it is sharded.

    Every rank draws every matrix, one at a time, and keeps what it holds. So all generators end in the same state.
    """
    if weight.is_meta:
        return
    local, held = weight.to_local() if isinstance(weight, DTensor) else weight, held_by_rank(weight)
    matrix, bound = local.new_empty(weight.shape[-2:]), weight.shape[-1] ** -0.5
    if weight.ndim == 2:
        local.copy_(matrix.uniform_(-bound, bound)[held])
        return
    for index in range(len(weight)):
        matrix.uniform_(-bound, bound)
        if held[0].start <= index < held[0].stop:
            local[index - held[0].start] = matrix[held[1:]]
