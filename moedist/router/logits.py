"""A gate's logits, which stay float32 even under autocast: rounding them to bf16 changes the choice."""

from typing import Any

import torch
from torch import Tensor

from moedist.backend import without_autocast


def _operand_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Tensor cores multiply 16-bit values exactly and sum in float32. Anything else is widened first."""
    return x.dtype if x.is_cuda and x.dtype == weight.dtype else torch.float32


class _Logits(torch.autograd.Function):
    """x · Wᵀ in float32, keeping no widened copy for the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if _operand_dtype(x, weight) == torch.float32:
            return x.float() @ weight.float().T
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dtype = _operand_dtype(x, weight)
        d_logits = d_logits.to(dtype)
        with without_autocast(x.device):
            dx = (d_logits @ weight.to(dtype)).to(x.dtype) if ctx.needs_input_grad[0] else None
            return dx, (d_logits.T @ x.to(dtype)).to(weight.dtype) if ctx.needs_input_grad[1] else None


def gate_logits(x: Tensor, weight: Tensor, real: Tensor | None) -> Tensor:
    """[T, E] from x [..., H]. Tokens that are False in `real` [T] may hold NaN, and are read as zeros."""
    x = x.reshape(-1, x.shape[-1])
    with without_autocast(x.device):
        return _Logits.apply(x if real is None else torch.where(real[:, None], x, 0), weight)
