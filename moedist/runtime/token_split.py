"""`TokenSplit`: how the ranks of a DTensor's mesh, which share one loss, divide its tokens among them."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from moedist.runtime import compat

UNEVEN = "the ranks give TokenParallel different numbers of tokens; pad them alike, or give the layer a DTensor"


@functools.cache
def ranks_of(mesh: DeviceMesh) -> tuple[int, ...]:
    with compat.without_dispatch_modes():
        return tuple(sorted(mesh.mesh.flatten().tolist()))


def check_plain(x: Tensor, weight: Tensor) -> None:
    if isinstance(x, DTensor) or isinstance(weight, DTensor):
        raise ValueError(
            f"{'x' if isinstance(x, DTensor) else 'the weight'} of a gate is a DTensor; call the whole layer with a "
            "DTensor or under moedist.TokenParallel, and under FSDP call the module that it wraps"
        )


class TokenSplit:
    """Each token of x [..., H] is in exactly one rank's *part*, which is a plain tensor [T, ·].

    A rank's *local* tokens are those that x gives it. Ranks that have the same ones take a run of them each. With x
    [2, 3, H] placed as (Shard(0), Replicate()) on 2 × 2 ranks, the first two ranks hold the first sequence, and their
    parts are its first two tokens and its last.

    x: this rank's part of the tokens.
    shape: the leading dimensions of the whole batch.
    ranks: the ranks of x's mesh.
    assumed_even: whether x was made from plain tensors, and so has its shape only if they all have the same.
    """

    def __init__(self, x: DTensor, assumed_even: bool = False):
        if x.ndim == 0:
            raise ValueError("x has the shape (); it must be [..., H]")
        self.mesh, self.shape, self.ranks = x.device_mesh, x.shape[:-1], ranks_of(x.device_mesh)
        self._unchecked = assumed_even
        self._given = [Replicate() if each.is_partial() else each for each in x.placements]
        # Any other placement, such as a shard of the hidden size, is undone first.
        self._local = [
            each if type(each) is Shard and each.dim % x.ndim < x.ndim - 1 else Replicate() for each in x.placements
        ]
        self._runs = [Shard(0) if each.is_replicate() else Replicate() for each in self._local]
        local = x.redistribute(placements=self._local).to_local()
        self._local_shape = local.shape[:-1]
        self.x = _Arrived.apply(self._run_of(local, local.shape[-1:]))

    def part(self, name: str, value: Any, dimensions: int = 1) -> Any:
        """This rank's part of a value that has so many `dimensions` for each token. Other types are left as they are.

        A plain tensor may have the local tokens or the whole batch's, in x's leading dimensions or flat.
        """
        if not isinstance(value, Tensor):
            return value
        at = max(value.ndim - dimensions, 0)
        leading, each = value.shape[:at], value.shape[at:]
        local, whole = (leading in (shape, (shape.numel(),)) for shape in (self._local_shape, self.shape))
        if isinstance(value, DTensor):
            if leading != self.shape or value.device_mesh != self.mesh:
                raise ValueError(
                    f"{name} is a DTensor of the shape {tuple(value.shape)} on {value.device_mesh}; "
                    f"it must start with x's leading dimensions {tuple(self.shape)}, and be on x's {self.mesh}"
                )
            return _Arrived.apply(self._run_of(value.redistribute(placements=self._local).to_local(), each))
        if local:
            return self._run_of(value, each)
        if whole and not value.requires_grad:
            return self.own(value.reshape(self.shape.numel(), *each))
        raise ValueError(
            f"{name} has the shape {tuple(value.shape)}; it must be a DTensor, or start with this rank's tokens "
            f"{tuple(self._local_shape)}, or if it needs no gradient with the whole batch's {tuple(self.shape)}"
        )

    def own(self, whole: Tensor) -> Tensor:
        """This rank's part of the whole batch's rows."""
        sizes, starts = compat.local_shape_and_offset(self.shape, self.mesh, self._local)
        held = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        return self._run_of(whole.reshape(*self.shape, *whole.shape[1:])[held], whole.shape[1:]).contiguous()

    def whole(self, part: Tensor) -> Tensor:
        """The whole batch's rows, from all ranks' parts. Each rank must find the same gradient for them."""
        if self._unchecked:
            self._check_even(part.device)
        return _Arrived.apply(self._joined(part).full_tensor()).reshape(self.shape.numel(), *part.shape[1:])

    def result(self, part: Tensor) -> DTensor:
        """All ranks' parts as a DTensor with x's placements. It is replicated where x was partial."""
        return self._joined(_Arrived.apply(part)).redistribute(placements=self._given)

    def summing_gradients(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """In this block the module's parameters are whole, plain tensors whose gradients are summed over the mesh.

        So they come out the same on all its ranks, and DDP or FSDP may then average over any of those, or none.
        """
        return compat.with_parameters(module, {name: self.summed(name, p) for name, p in module.named_parameters()})

    def summed(self, name: str, parameter: Tensor) -> Tensor:
        """The whole, plain tensor that takes one parameter's place in `summing_gradients`."""
        if isinstance(parameter, DTensor):
            if not set(ranks := ranks_of(parameter.device_mesh)) <= set(self.ranks):
                raise ValueError(
                    f"{name} is a DTensor on the ranks {list(ranks)}, and x on {list(self.ranks)}; "
                    "x's mesh must hold them all, and under FSDP call the module that it wraps"
                )
            parameter = _Arrived.apply(parameter.full_tensor())
        return _Summed.apply(parameter, self.mesh) if parameter.requires_grad else parameter

    def _check_even(self, device: torch.device) -> None:
        """Fail if the ranks' numbers of tokens differ, since a gather would hang. A GPU asserts it on the device."""
        self._unchecked, count = False, self._local_shape.numel()
        with compat.without_dispatch_modes():
            # The maximum of [−count, count] gives both the fewest tokens, negated, and the most.
            most = torch.full((), count, device=device) * torch.arange(-1, 2, 2, device=device)
            for group in self.mesh.get_all_groups():
                dist.all_reduce(most, dist.ReduceOp.MAX, group)
            if not most.is_cpu:
                compat.assert_async(most.sum() == 0, f"moedist: {UNEVEN}")
            elif most.sum():
                raise ValueError(UNEVEN)

    def _run_of(self, local: Tensor, each: Sequence[int]) -> Tensor:
        rows = local.reshape(self._local_shape.numel(), *each)
        if Replicate() not in self._local:
            return rows
        # Only ranks with the same local tokens communicate, so the others can pass for replicas.
        return DTensor.from_local(rows, self.mesh).redistribute(placements=self._runs).to_local()

    def _joined(self, part: Tensor) -> DTensor:
        each = part.shape[1:]
        if Replicate() in self._local:
            part = self._placed(part, self._runs, (self._local_shape.numel(), *each)).full_tensor()
        return self._placed(part.reshape((*self._local_shape, *each)), self._local, (*self.shape, *each))

    def _placed(self, local: Tensor, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
        stride = tuple(torch.Size(shape[at + 1 :]).numel() for at in range(len(shape)))
        return DTensor.from_local(local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=stride)


class _Arrived(torch.autograd.Function):
    """Wait for a tensor, and for its gradient, if a collective of torch's still writes it. A kernel would not."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return compat.arrived(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return compat.arrived(grad)


class _Summed(torch.autograd.Function):
    """Pass a parameter through, and sum its gradient over the mesh."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return parameter

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        for group in ctx.mesh.get_all_groups():
            dist.all_reduce(total, group=group)
        return total, None
