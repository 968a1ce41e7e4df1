"""The baseline's layer as a training script with float32 weights would use it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import moedist
from harness.bench.contenders import stock_layer


@torch.compile(dynamic=False)
def _add(total: Tensor, more: Tensor) -> None:
    total.add_(more)


@torch.compile(dynamic=False)
def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def _add_to_master(master: Tensor, copy: Tensor) -> None:
    grad, copy.grad = copy.grad, None
    assert grad is not None
    if master.grad is None:
        master.grad = _cast(grad, master.dtype)
    else:
        _add(master.grad, grad)


class StockMoE(nn.Module):
    """`stock_layer` on bf16 copies of a layer's weights, whose gradients it adds up in float32, in one pass each."""

    def __init__(self, layer: moedist.MoE, function: Callable[..., Tensor] = stock_layer):
        super().__init__()
        self.masters, self.top_k, self.function = tuple(layer.parameters()), layer.config.top_k, function
        self.copies: list[Tensor] = []

    def cast(self) -> None:
        """Make the bf16 copies. Call this once a step."""
        self.copies = [_cast(master.detach(), torch.bfloat16).requires_grad_() for master in self.masters]
        for master, copy in zip(self.masters, self.copies, strict=True):
            copy.register_post_accumulate_grad_hook(partial(_add_to_master, master))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):  # it would widen the sum over a token's experts
            return self.function(x.flatten(0, -2).bfloat16(), *self.copies, self.top_k).view(x.shape)
