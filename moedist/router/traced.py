"""The top-k as two custom ops, which is how `torch.compile` sees it. `rule` is a `RouterConfig` as JSON."""

from typing import Any

import torch
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router import topk
from moedist.sizes import cdiv


@torch.library.custom_op("moedist::top_k", mutates_args=())
def top_k(logits: Tensor, k: int, rule: str) -> tuple[Tensor, Tensor]:
    """The weights and the bitmap."""
    bitmap, weights = topk.top_k_forward(logits.contiguous(), k, RouterConfig._from_json(rule))
    return weights, bitmap


@top_k.register_fake
def _(logits: Tensor, k: int, rule: str) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    bitmap = logits.new_empty(tokens, cdiv(experts, 8), dtype=torch.uint8)
    return logits.new_empty(tokens, k, dtype=torch.float32), bitmap


@torch.library.custom_op("moedist::top_k_backward", mutates_args=())
def top_k_backward(logits: Tensor, bitmap: Tensor, d_weights: Tensor, rule: str) -> Tensor:
    return topk.top_k_backward(
        logits.contiguous(), bitmap.contiguous(), d_weights.contiguous(), RouterConfig._from_json(rule)
    )


@top_k_backward.register_fake
def _(logits: Tensor, bitmap: Tensor, d_weights: Tensor, rule: str) -> Tensor:
    return logits.new_empty(logits.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, ctx.rule = inputs
    ctx.save_for_backward(logits, output[1])


def _backward(ctx: Any, d_weights: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    logits, bitmap = ctx.saved_tensors
    return top_k_backward(logits, bitmap, d_weights, ctx.rule), None, None


top_k.register_autograd(_backward, setup_context=_keep)
