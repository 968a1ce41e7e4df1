"""Experts on a 2-D mesh, whose gradients are summed over its replicas."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from moedist.runtime import compat
from moedist.runtime.first_order import first_order
from moedist.runtime.shards import like_parameter

PLACEMENTS = {1: (Shard(0),), 2: (Replicate(), Shard(0))}  # by the mesh's number of dimensions
UNREDUCED = (Partial(), Shard(0))


@dataclass
class Reduction:
    """Whether a layer defers the sum of its gradients over the replicas to a later backward, as under `no_sync`."""

    deferred: bool = False

    def waits(self) -> bool:
        """Whether the running backward leaves the sum to a later one.

        A pipeline's schedule makes DDP and FSDP reduce in each step whatever they were told, so the experts do too.
        """
        return self.deferred and not ((call := compat.pipeline_call()) and call.reduces)


class _Local(torch.autograd.Function):
    """`to_local` with a backward that sums over the replicas. torch's own would take each replica's part for the sum.

    It is also several times quicker, and so serves meshes without replicas too. A gradient whose sum is deferred has a
    `Partial` placement, so nothing can mistake it for the whole.
    """

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, reduction: Reduction, dtype: torch.dtype | None) -> Tensor:
        ctx.parameter, ctx.reduction, local = parameter, reduction, compat.local_tensor(parameter)
        ctx.set_materialize_grads(False)
        return local.detach() if dtype is None else local.new_empty_strided(local.shape, [0] * local.ndim, dtype=dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: list[Tensor], grad: Tensor | None) -> tuple[DTensor | None, None, None]:
        return None if grad is None else _reduced(grad.contiguous(), ctx), None, None


def _reduced(grad: Tensor, ctx: Any) -> DTensor:
    parameter, mesh = ctx.parameter, ctx.parameter.device_mesh
    if mesh.ndim == 1 or mesh.size(0) == 1:
        return compat.placed_like(grad, parameter) if grad.dtype == parameter.dtype else like_parameter(grad, parameter)
    held = parameter.grad if parameter.is_leaf and compat.writes_grad_of_input(ctx) else None
    waiting = isinstance(held, DTensor) and held.placements == UNREDUCED
    if ctx.reduction.waits():
        if isinstance(held, DTensor) and not waiting:  # adding to it would start a reduction
            parameter.grad = like_parameter(held.to_local().mul_(mesh.get_local_rank(0) == 0), parameter, UNREDUCED)
        return like_parameter(grad, parameter, UNREDUCED)
    if isinstance(held, DTensor) and waiting:
        grad, parameter.grad = grad.add_(held.to_local()), None
    dist.all_reduce(grad, group=mesh.get_group(0))
    return like_parameter(grad, parameter)


def local_part(parameter: DTensor, reduction: Reduction, dtype: torch.dtype | None = None) -> Tensor:
    """Return this rank's experts, which must have the placements of `shard_experts`.

    With a `dtype` the result has no values, and takes their gradient in that dtype.
    """
    _check_placements(parameter)
    return _Local.apply(parameter, reduction, dtype)


def traced_local_part(parameter: DTensor) -> Tensor:
    """`local_part` for the compiler. A graph fixes its gradients' placements, so it never defers their sum."""
    _check_placements(parameter)
    mesh = parameter.device_mesh
    if mesh.ndim == 1 or mesh.size(0) == 1:
        return parameter.to_local()
    # The backward of this redistribution, which moves nothing, is the sum over the replicas.
    return parameter.redistribute(mesh, parameter.placements).to_local(grad_placements=UNREDUCED)


def _check_placements(parameter: DTensor) -> None:
    mesh = parameter.device_mesh
    if parameter.placements != PLACEMENTS.get(mesh.ndim) or parameter.shape[0] % mesh.size(-1):
        raise ValueError(
            f"{len(parameter)} experts have the placements {parameter.placements} on a mesh of the shape {mesh.shape}; "
            "shard them with moedist.shard_experts, and under FSDP call the module that it wraps"
        )
