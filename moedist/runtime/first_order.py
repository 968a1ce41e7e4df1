"""`@first_order`: a backward whose results raise if they are differentiated again."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from moedist.runtime import compat

Gradients = tuple[Tensor | None, ...]
NO_SECOND_ORDER = (
    "moedist has no second derivatives, which a gradient penalty, a Hessian product and torch.autograd.functional.jvp "
    "need; detach this gradient, or take finite differences"
)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *links: Tensor | None) -> Gradients:
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(NO_SECOND_ORDER)


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """For `backward(ctx, saved, *grads)`, which gets its saved tensors as a list that it may empty.

    With `create_graph=True`, the results hang on a node that raises. Autograd runs only the nodes that lead to what is
    being differentiated, so that node is linked to the incoming gradients and the saved tensors. A function that is
    not linear must therefore save its inputs or an output. torch's `once_differentiable` makes no such links, and so
    drops the function's part of a second derivative in silence.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Tensor | None) -> Gradients:
        saved = list(ctx.saved_tensors)
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *grads)
        links = [*grads, *saved]
        with torch.no_grad():
            gradients = backward(ctx, saved, *grads)
        return _Refusal.apply(gradients, *links)

    return checked


def needs_backward(*inputs: Tensor | None) -> bool:
    """Whether autograd would record an op on these inputs."""
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_differentiated(*inputs: Tensor | None) -> bool:
    """Whether a stage of these inputs must run in its autograd function, which also refuses forward-mode tangents."""
    return needs_backward(*inputs) or compat.in_forward_mode()
