"""The gate's logits and choice as one autograd function, with one stage for the forward and one for the backward."""

from typing import Any

import torch
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router.gate.gemm import gate_gemm
from moedist.router.topk import top_k_forward, weigh, weights_backward
from moedist.runtime.first_order import first_order, is_differentiated
from moedist.runtime.kernels import uses_kernels
from moedist.runtime.precision import without_autocast
from moedist.runtime.stage import in_graph, stage


@stage("gate")
def gate_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, correction: Tensor | None,
    replay: Tensor | None, top_k: int, rule: RouterConfig,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    logits = gate_gemm(x, weight.T, torch.float32, "logits")  # any rounding would change the choice
    if bias is not None:
        logits = logits + bias
    if replay is None:
        bitmap, weights = top_k_forward(logits, top_k, rule, correction, False, mask)
    else:  # a copy, because autograd cannot keep a tensor that was made in inference mode
        bitmap = (replay.clone() if mask is None else replay * mask[:, None]).contiguous()
        weights = weigh(logits, bitmap, top_k, rule)
    return weights, bitmap, logits


@stage("gate's gradient")
def gate_backward(
    x: Tensor, weight: Tensor, mask: Tensor | None, logits: Tensor, bitmap: Tensor, d_weights: Tensor | None,
    d_logits: Tensor | None, top_k: int, rule: RouterConfig, needs: tuple[bool, bool], bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of x and of the weight, each if it is among the `needs`, and of the bias if that has a dtype."""
    # A 16-bit layer rounds d_logits to its dtype, so that tensor cores need one product for each gradient.
    dtype = x.dtype if x.dtype == weight.dtype and uses_kernels(x.device) else torch.float32
    d_weights = logits.new_zeros(logits.shape[0], top_k) if d_weights is None else d_weights.contiguous()
    written = dtype if bias_dtype is None else torch.float32
    d_logits = weights_backward(logits, bitmap, d_weights, top_k, rule, False, mask, d_logits, written)
    d_bias = None if bias_dtype is None else d_logits.sum(0).to(bias_dtype)
    d_logits, dx, d_weight = d_logits.to(dtype), None, None
    if needs[0]:
        dx = gate_gemm(d_logits, weight, x.dtype, "dgrad")
    if needs[1]:
        d_weight = gate_gemm(d_logits.T, x, weight.dtype, "wgrad")
    return dx, d_weight, d_bias


def _flat(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, others: tuple[Any, ...]) -> Any:
        """`others` are the rest of `gate_forward`'s arguments, which autograd need not see."""
        tokens, (mask, _, _, top_k, rule) = _flat(x), others
        results = _, bitmap, logits = gate_forward(tokens, weight, bias, *others)
        if mask is not None:  # a masked token may hold NaN, which its gradient of zero would not cancel
            tokens = torch.where(mask[:, None], tokens, 0)
        ctx.save_for_backward(tokens, weight, mask, logits, bitmap)
        ctx.set_materialize_grads(False)
        needs = ctx.needs_input_grad
        ctx.options = top_k, rule, needs[:2], bias.dtype if bias is not None and needs[2] else None
        ctx.shape = None if x.ndim == 2 else x.shape
        return results

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: list[Any], d_weights: Tensor | None, _: None, d_logits: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, weight, mask, logits, bitmap = saved
        with without_autocast(x.device):
            dx, d_weight, d_bias = gate_backward(x, weight, mask, logits, bitmap, d_weights, d_logits, *ctx.options)
        return dx if dx is None or ctx.shape is None else dx.view(ctx.shape), d_weight, d_bias, None


@in_graph
def apply_gate(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, correction: Tensor | None,
    replay: Tensor | None, top_k: int, rule: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A `Routing`'s weights and bitmap for the tokens x [..., H], and the float32 logits [T, E].

    Tokens that are False in `mask` [T] go nowhere and get no gradient. They may hold NaN, and then so do their logits.
    `correction` is added to the scores for the choice, and the bitmap `replay` takes the choice's place. `rule` is a
    `RouterConfig` as text.
    """
    others = mask, correction, replay, top_k, RouterConfig._from_text(rule)
    with without_autocast(x.device):
        if is_differentiated(x, weight, bias):
            return _Gate.apply(x, weight, bias, others)
        return gate_forward(_flat(x), weight, bias, *others)
