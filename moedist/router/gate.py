"""The gate: tokens to float32 logits to a `Routing`."""

from typing import Any

import torch
from torch import Tensor, nn

from moedist.backend import without_autocast
from moedist.checks import check_tokens
from moedist.config import MoEConfig
from moedist.router.route import route_unchecked
from moedist.router.routing import Routing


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


class Gate(nn.Module):
    """Holds `weight` [E, H]. Logits stay float32, even under autocast: rounding them to bf16 changes the choice."""

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None, dtype: torch.dtype | None = None):
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.config.hidden_size**-0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Routing:
        """Route the tokens x [..., H]. Leading dimensions are flattened into T."""
        check_tokens(x, self.config.hidden_size, self.weight)
        with without_autocast(x.device):
            logits = _Logits.apply(x.reshape(-1, x.shape[-1]), self.weight)
        return route_unchecked(logits, self.config.top_k, self.config.router)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.config.hidden_size}, num_experts={self.config.num_experts}, top_k={self.config.top_k}"
        )
