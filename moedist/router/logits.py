"""A gate's logits, which stay float32 even under autocast or with TF32 allowed: any rounding changes the choice."""

from typing import Any

import torch
from torch import Tensor

from moedist.runtime.precision import float32_mm, without_autocast
from moedist.runtime.stage import in_graph, stage


def _operand_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Tensor cores multiply 16-bit values exactly and sum in float32. Anything else is widened first."""
    return x.dtype if x.is_cuda and x.dtype == weight.dtype else torch.float32


@stage("gate")
def _float32_logits(x: Tensor, weight: Tensor) -> Tensor:
    """This is a stage so that compiled code too keeps TF32 out."""
    return float32_mm(x.float(), weight.float().T)


class _Logits(torch.autograd.Function):
    """x · Wᵀ in float32, keeping no widened copy for the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if _operand_dtype(x, weight) == torch.float32:
            return _float32_logits(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dtype = _operand_dtype(x, weight)
        d_logits = d_logits.to(dtype)
        with without_autocast(x.device):
            dx = (d_logits @ weight.to(dtype)).to(x.dtype) if ctx.needs_input_grad[0] else None
            return dx, (d_logits.T @ x.to(dtype)).to(weight.dtype) if ctx.needs_input_grad[1] else None


@in_graph
def gate_logits(x: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    """The logits [T, E] of x [..., H]. Tokens that are False in `mask` [T] may hold NaN, and are read as zeros."""
    x = x.reshape(-1, x.shape[-1])
    with without_autocast(x.device):
        return _Logits.apply(x if mask is None else torch.where(mask[:, None], x, 0), weight)
