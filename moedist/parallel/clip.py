"""The gradient norm of a model that is partly sharded."""

from collections.abc import Iterable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moedist.experts.replicas import UNREDUCED
from moedist.runtime import compat
from moedist.runtime.pipelines import parts_with


def check_max_norm(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name}={value!r} must be a positive number; use inf for no clipping")


def reduce_partial_(parameters: Iterable[Tensor]) -> None:
    """Sum the gradients that DTensor has left `Partial`, as it does a norm's under sequence parallelism.

    Raise for those that `no_sync` has left so, since the other parameters' are then not reduced either.
    """
    grads = {each: each.grad for each in parameters if isinstance(each.grad, DTensor)}
    partial = {each: grad for each, grad in grads.items() if any(part.is_partial() for part in grad.placements)}
    if any(grad.placements == UNREDUCED for grad in partial.values()):
        raise ValueError(
            f"a gradient has the placements {UNREDUCED}, and so is not reduced yet; "
            "run the last backward outside no_sync"
        )
    for parameter, grad in partial.items():
        parameter.grad = grad.redistribute(placements=cast(DTensor, parameter).placements)


def _stages_group(
    pipeline: DeviceMesh | dist.ProcessGroup | None, parameters: list[Tensor], summed: Iterable[dist.ProcessGroup]
) -> dist.ProcessGroup | None:
    """Check `pipeline` and return its group, if it has other ranks. `summed` hold the shards of our gradients."""
    group = pipeline.get_group() if isinstance(pipeline, DeviceMesh) and pipeline.ndim == 1 else pipeline
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"pipeline={pipeline!r} must be a 1-D DeviceMesh or a ProcessGroup, such as mesh['pp']")
    others = set() if group is None else set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
    for part in parts_with(parameters):
        if others != part.others and (group is None or others):
            raise ValueError(
                f"these parameters are of a pipeline's stage {part.number}, and the norm needs the stages on the ranks "
                f"{sorted(part.others)} too; pass the pipeline's mesh or group, as in pipeline=mesh['pp']"
            )
    if others and any(others.intersection(dist.get_process_group_ranks(each)) for each in summed):
        raise ValueError(
            "pipeline has ranks that hold shards of these same gradients, which would count twice; "
            "it must have one rank of each stage, such as mesh['pp']"
        )
    return group if others else None


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor] | Tensor, max_norm: float, *, pipeline: DeviceMesh | dist.ProcessGroup | None = None
) -> Tensor:
    """Scale the gradients to a global 2-norm of at most `max_norm`, and return the norm that they had.

    Unlike torch's, it takes plain tensors, which count as replicated, beside DTensors. All ranks must call it.
    With the mesh or the group of a `pipeline`, the norm is that of all its stages' parameters.
    """
    check_max_norm("max_norm", max_norm)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    reduce_partial_(parameters)
    # Gradients are summed together if the same process groups hold their shards.
    by_groups: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    for grad in (parameter.grad for parameter in parameters):
        if isinstance(grad, DTensor):
            split = [dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate()]
            by_groups.setdefault(tuple(map(grad.device_mesh.get_group, split)), []).append(grad.to_local())
        elif grad is not None:
            by_groups.setdefault((), []).append(grad)
    stages = _stages_group(pipeline, parameters, (group for groups in by_groups for group in groups))
    total = torch.zeros((), dtype=torch.float32)
    for groups, grads in by_groups.items():
        squares = torch.stack(compat.foreach_norm(grads, 2, dtype=torch.float32)).square().sum()
        for group in groups:
            dist.all_reduce(squares, group=group)
        total = total + squares
    if stages is not None:  # a stage without gradients takes part too
        total = total if by_groups else total.to(compat.device_of_group(stages))
        dist.all_reduce(total, group=stages)
    norm = total.sqrt()
    for grads in by_groups.values():
        compat.foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
