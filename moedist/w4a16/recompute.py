"""How frozen modules run: which dtypes the fused GEMMs take, and a backward that saves no decoded weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from moedist.runtime import compat
from moedist.runtime.first_order import first_order, needs_backward
from moedist.runtime.kernels import uses_kernels
from moedist.runtime.precision import without_autocast

Function = Callable[..., Tensor]


def decodes_in_registers(x: Tensor) -> bool:
    """Whether the GEMMs of gemm.py, which decode as they multiply, take x's dtype on its device."""
    return x.dtype != torch.float32 or not uses_kernels(x.device)


class _Recomputed(torch.autograd.Function):
    """Run `fast`, and in the backward run `differentiable` on the same inputs for their gradients."""

    @staticmethod
    def forward(ctx: Any, fast: Function, differentiable: Function, tiles: list[Tensor], *inputs: Any) -> Tensor:
        ctx.differentiable = differentiable
        ctx.versions = [(each, compat.version_of(each)) for each in tiles]
        ctx.save_for_backward(*inputs)
        return fast(*inputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], dy: Tensor) -> tuple[Tensor | None, ...]:
        if any(compat.version_of(each) != version for each, version in ctx.versions):
            raise RuntimeError("frozen weights were loaded between a forward and its backward")
        needs = ctx.needs_input_grad[3:]
        inputs = [x.detach().requires_grad_() if need else x for x, need in zip(saved, needs, strict=True)]
        with torch.enable_grad(), without_autocast(dy.device):
            y = ctx.differentiable(*inputs)
            found = iter(torch.autograd.grad(y, [x for x, need in zip(inputs, needs, strict=True) if need], dy))
        return None, None, None, *(next(found) if need else None for need in needs)


def run(
    fast: Function, differentiable: Function, fixed: tuple[Any, ...], tiles: list[Tensor], *inputs: Tensor | None
) -> Tensor:
    """Return `fast(*fixed, *inputs)`. A backward recomputes it with `differentiable`, so a forward alone pays nothing.

    Both read `tiles`, which must not change in between.
    """
    if needs_backward(*inputs):
        return _recomputed(partial(fast, *fixed), partial(differentiable, *fixed), tiles, *inputs)
    if not torch.compiler.is_compiling() and compat.in_forward_mode() and any(map(_has_tangent, inputs)):
        raise RuntimeError("frozen weights have no forward-mode derivative on a GPU; use backward or autograd.grad")
    return fast(*fixed, *inputs)


def _has_tangent(x: Tensor | None) -> bool:
    """Whether x has a forward-mode tangent that a kernel would silently drop."""
    return x is not None and unpack_dual(x).tangent is not None and uses_kernels(x.device)


@compat.outside_graph
def _recomputed(*args: Any) -> Tensor:
    return _Recomputed.apply(*args)
