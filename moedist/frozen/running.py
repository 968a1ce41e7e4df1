"""What frozen modules share in a call: the dtypes that are decoded, and a backward that keeps no wide weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moedist import backend

Function = Callable[..., Tensor]


def decodes_in_registers(x: Tensor) -> bool:
    """Whether the products of gemm/w4a16.py take x's dtype on its device."""
    return x.dtype != torch.float32 or x.device.type not in backend.KERNEL_DEVICES


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fast: Function, differentiable: Function, tiles: list[Tensor], *inputs: Any) -> Tensor:
        ctx.differentiable = differentiable
        ctx.versions = [(each, each._version) for each in tiles if not each.is_inference()]
        ctx.save_for_backward(*inputs)
        return fast(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if any(each._version != version for each, version in ctx.versions):
            raise RuntimeError("frozen weights were loaded between a forward and its backward")
        needs = ctx.needs_input_grad[3:]
        inputs = [x.detach().requires_grad_() if need else x for x, need in zip(ctx.saved_tensors, needs, strict=True)]
        with torch.enable_grad(), backend.without_autocast(dy.device):
            y = ctx.differentiable(*inputs)
            found = iter(torch.autograd.grad(y, [x for x, need in zip(inputs, needs, strict=True) if need], dy))
        return None, None, None, *(next(found) if need else None for need in needs)


def run(fast: Function, differentiable: Function, tiles: list[Tensor], *inputs: Tensor | None) -> Tensor:
    """`fast(*inputs)`. A backward runs `differentiable`, which computes the same, so a forward alone pays nothing.

    Both read `tiles`, which must not change in between.
    """
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _recomputed(fast, differentiable, tiles, *inputs)
    return fast(*inputs)


@torch._disable_dynamo
def _recomputed(*args: Any) -> Tensor:
    return _Recomputed.apply(*args)
