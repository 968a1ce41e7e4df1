"""topk.py as differentiable custom ops, which is how `torch.compile` sees it. `rule` is a `RouterConfig` as text."""

from typing import Any

import torch
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router import topk
from moedist.sizes import cdiv

_config = RouterConfig._from_text


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@torch.library.custom_op("moedist::top_k", mutates_args=())
def top_k(logits: Tensor, k: int, rule: str, bias: Tensor | None, dense: bool) -> tuple[Tensor, Tensor]:
    """The weights and the bitmap."""
    bitmap, weights = topk.top_k_forward(logits.contiguous(), k, _config(rule), _contiguous(bias), dense)
    return weights, bitmap


@top_k.register_fake
def _(logits: Tensor, k: int, rule: str, bias: Tensor | None, dense: bool) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(logits.shape) if dense else logits.new_empty(tokens, k, dtype=torch.float32)
    return weights, logits.new_empty(tokens, cdiv(experts, 8), dtype=torch.uint8)


@torch.library.custom_op("moedist::weigh", mutates_args=())
def weigh(logits: Tensor, k: int, rule: str, bitmap: Tensor | None) -> Tensor:
    return topk.weigh(logits.contiguous(), _contiguous(bitmap), k, _config(rule))


@weigh.register_fake
def _(logits: Tensor, k: int, rule: str, bitmap: Tensor | None) -> Tensor:
    return logits.new_empty(logits.shape if bitmap is None else (logits.shape[0], k), dtype=torch.float32)


@torch.library.custom_op("moedist::weights_backward", mutates_args=())
def weights_backward(logits: Tensor, bitmap: Tensor | None, grad: Tensor, k: int, rule: str, dense: bool) -> Tensor:
    return topk.weights_backward(logits.contiguous(), _contiguous(bitmap), grad.contiguous(), k, _config(rule), dense)


@weights_backward.register_fake
def _(logits: Tensor, bitmap: Tensor | None, grad: Tensor, k: int, rule: str, dense: bool) -> Tensor:
    return logits.new_empty(logits.shape)


def _keep_choice(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, k, rule, _, dense = inputs
    ctx.save_for_backward(logits, output[1])
    ctx.options = k, rule, dense


def _keep_given(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, k, rule, bitmap = inputs
    ctx.save_for_backward(logits, bitmap)
    ctx.options = k, rule, bitmap is None


def _backward(ctx: Any, d_weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    logits, bitmap = ctx.saved_tensors
    return weights_backward(logits, bitmap, d_weights, *ctx.options), *[None] * (len(ctx.needs_input_grad) - 1)


top_k.register_autograd(_backward, setup_context=_keep_choice)
weigh.register_autograd(_backward, setup_context=_keep_given)
