"""The gradient norm of a model that is partly sharded."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moedist.runtime import compat


def check_max_norm(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name}={value!r} must be a positive number; use inf for no clipping")


def check_reduced(parameters: Iterable[Tensor]) -> None:
    """Raise if a gradient still waits for its sum over ranks, so that this rank's values are only a part of it."""
    for grad in (parameter.grad for parameter in parameters):
        if isinstance(grad, DTensor) and any(placement.is_partial() for placement in grad.placements):
            raise ValueError(
                f"a gradient has the placements {grad.placements}, and so is not reduced yet; "
                "run the last backward outside no_sync"
            )


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Scale the gradients to a global 2-norm of at most `max_norm`, and return the norm that they had.

    Unlike torch's, it takes plain tensors, which count as replicated, beside DTensors. All ranks must call it.
    """
    check_max_norm("max_norm", max_norm)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    check_reduced(parameters)
    # Gradients are summed together if the same process groups hold their shards.
    by_groups: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    for grad in (parameter.grad for parameter in parameters):
        if isinstance(grad, DTensor):
            split = [dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate()]
            by_groups.setdefault(tuple(map(grad.device_mesh.get_group, split)), []).append(grad.to_local())
        elif grad is not None:
            by_groups.setdefault((), []).append(grad)
    total = torch.zeros((), dtype=torch.float32)
    for groups, grads in by_groups.items():
        squares = torch.stack(compat.foreach_norm(grads, 2, dtype=torch.float32)).square().sum()
        for group in groups:
            dist.all_reduce(squares, group=group)
        total = total + squares
    norm = total.sqrt()
    for grads in by_groups.values():
        compat.foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
