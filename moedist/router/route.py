"""`route`: logits to a differentiable `Routing`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moedist.checks import FLOAT_DTYPES, check_choice
from moedist.config import RouterConfig
from moedist.router import traced
from moedist.router.routing import Routing
from moedist.router.topk import top_k_backward, top_k_forward

DEFAULT_RULE = RouterConfig()


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, config: RouterConfig) -> tuple[Tensor, Tensor]:
        bitmap, weights = top_k_forward(logits, top_k, config)
        ctx.save_for_backward(logits, bitmap)
        ctx.config = config
        ctx.set_materialize_grads(False)
        return bitmap, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, d_weights: Tensor | None) -> tuple[Tensor | None, None, None]:
        if d_weights is None:
            return None, None, None
        logits, bitmap = ctx.saved_tensors
        return top_k_backward(logits, bitmap, d_weights.contiguous(), ctx.config), None, None


def route(logits: Tensor, top_k: int, config: RouterConfig | None = None) -> Routing:
    """Choose `top_k` experts for each row of `logits` [..., E]. Leading dimensions are flattened into T.

    The arithmetic is float32. Ties go to the lowest index, and NaN ranks above everything, so a row always has
    exactly `top_k` bits.
    """
    config = DEFAULT_RULE if config is None else config
    if logits.ndim == 0:
        raise ValueError("logits is a scalar; it must have the shape [..., num_experts]")
    check_choice("logits.dtype", logits.dtype, FLOAT_DTYPES)
    config.check(int(logits.shape[-1]), top_k)
    return route_unchecked(logits.reshape(-1, logits.shape[-1]).contiguous(), top_k, config)


def route_unchecked(logits: Tensor, top_k: int, config: RouterConfig) -> Routing:
    """For contiguous logits [T, E] that fit the rule."""
    if torch.compiler.is_compiling():
        weights, bitmap = traced.top_k(logits, top_k, config._json)
    else:
        bitmap, weights = _TopK.apply(logits, top_k, config)
    return Routing(bitmap, weights, logits.shape[1])
