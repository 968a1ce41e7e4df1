"""The ops of topk.py and slots.py with their autograd functions. `rule` is a `RouterConfig` as text."""

import inspect
from typing import Any

import torch
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router import slots, topk
from moedist.runtime import compat
from moedist.runtime.first_order import first_order, is_differentiated
from moedist.runtime.stage import in_graph, stage

_top_k = stage("top-k")(topk.top_k_forward)
_weigh = stage("routing weights")(topk.weigh)
_weights_backward = stage("routing weights' gradient")(topk.weights_backward)
_sort_indices = stage("indices to routing")(slots.sort_indices)
_gather_slots = stage("moved weights' gradient")(slots.gather_slots)


class _Weigh(torch.autograd.Function):
    """The routing weights of the experts in a bitmap, as a function of the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, k: int, config: RouterConfig, bitmap: Tensor | None) -> Any:
        ctx.save_for_backward(logits, bitmap)
        ctx.options = k, config, bitmap is None
        return _weigh(logits, bitmap, k, config)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Tensor], d_weights: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        logits, bitmap = saved
        d_logits = (
            None if d_weights is None else _weights_backward(logits, bitmap, d_weights.contiguous(), *ctx.options)
        )
        return d_logits, *[None] * (len(ctx.needs_input_grad) - 1)


class _TopK(_Weigh):
    """`_Weigh` for experts that it chooses itself."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, k: int, config: RouterConfig, bias: Tensor | None, dense: bool = False
    ) -> Any:
        bitmap, weights = _top_k(logits, k, config, bias, dense)
        ctx.save_for_backward(logits, bitmap)
        ctx.options = k, config, dense
        ctx.set_materialize_grads(False)
        return weights, bitmap


@in_graph
def top_k(logits: Tensor, k: int, rule: str, bias: Tensor | None, dense: bool) -> tuple[Tensor, Tensor]:
    """The weights and the bitmap, as from `topk.top_k_forward`."""
    return _TopK.apply(logits.contiguous(), k, RouterConfig._from_text(rule), bias, dense)


@in_graph
def weigh(logits: Tensor, k: int, rule: str, bitmap: Tensor | None) -> Tensor:
    """The weights of the experts in a contiguous `bitmap`, or of all experts, as from `topk.weigh`."""
    return _Weigh.apply(logits.contiguous(), k, RouterConfig._from_text(rule), bitmap)


class MoveWeights(torch.autograd.Function):
    """Move routing weights to other slots, and their gradients back."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, packed_by: Any, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        """`packed_by(*arguments)` is a stage that moves `weights`, and gives what `slots.empty_slots` has room for."""
        packed, bitmap, moves = packed_by(*arguments)
        ctx.save_for_backward(moves)
        ctx.set_materialize_grads(False)
        ctx.dtype = weights.dtype
        return packed, bitmap

    @staticmethod
    def backward(ctx: Any, d_packed: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        """With `create_graph=True` it takes the reference, which torch can differentiate again."""
        gather = inspect.unwrap(slots.gather_slots) if torch.is_grad_enabled() else _gather_slots
        return None if d_packed is None else gather(ctx.saved_tensors[0], d_packed, ctx.dtype), None, None


@in_graph
def routing_of_indices(index: Tensor, weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The weights and the bitmap of `slots.sort_indices`, differentiable in the weights."""
    if compat.in_forward_mode() or compat.in_function_transform():  # torch has these rules for the reference only
        return inspect.unwrap(slots.sort_indices)(index, weights, num_experts)[:2]
    if is_differentiated(weights):
        return MoveWeights.apply(weights, _sort_indices, (index, weights, num_experts))
    return _sort_indices(index, weights, num_experts)[:2]
