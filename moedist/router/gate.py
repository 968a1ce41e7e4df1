"""The gate: tokens to float32 logits to a `Routing`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moedist.config import MoEConfig
from moedist.router.route import route
from moedist.router.routing import Routing


class _NarrowLogits(torch.autograd.Function):
    """x · Wᵀ for 16-bit operands on the tensor cores, keeping the float32 sums and making no float32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_logits = d_logits.to(x.dtype)
        needs_x, needs_weight = ctx.needs_input_grad
        return d_logits @ weight if needs_x else None, d_logits.T @ x if needs_weight else None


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
        """Route the tokens x [T, H]."""
        with torch.autocast(x.device.type, enabled=False):
            if x.is_cuda and x.dtype == self.weight.dtype != torch.float32:
                logits = _NarrowLogits.apply(x, self.weight)
            else:
                logits = F.linear(x.float(), self.weight.float())
        return route(logits, self.config.top_k, self.config.router)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.config.hidden_size}, num_experts={self.config.num_experts}, top_k={self.config.top_k}"
        )
