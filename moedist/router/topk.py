"""The fused top-k, the weights of a choice that is given, and the backward of both.

Logits are contiguous [T, E]. Weights are those of a `Routing`, or if `dense`, [T, E] in the logits' dtype. A token that
is False in `mask` [T] has no experts and no gradient, whatever its logits hold.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router.maps import bitmap_to_bytemap, bytemap_to_bitmap
from moedist.router.scores import score, shares, shares_backward
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import cdiv


def choose(scores: Tensor, allowed: Tensor, count: int | Tensor) -> Tensor:
    """Mark the `count` best allowed scores of each row. NaN is best, and ties go to the lowest index."""
    ranked = scores.sort(dim=-1, descending=True, stable=True).indices
    allowed = allowed.gather(-1, ranked)
    return torch.zeros_like(allowed).scatter(-1, ranked, allowed & (allowed.cumsum(-1) <= count))


def _chosen(logits: Tensor, bitmap: Tensor | None) -> Tensor:
    return torch.ones_like(logits, dtype=torch.bool) if bitmap is None else bitmap_to_bytemap(bitmap, logits.shape[1])


def _slots(chosen: Tensor, top_k: int) -> Tensor:
    """Return each expert's slot [T, E] in its token's weights, or k for an expert that has none."""
    return torch.where(chosen, chosen.cumsum(1) - 1, top_k).clamp_max(top_k)


def _weights(logits: Tensor, chosen: Tensor, top_k: int, config: RouterConfig, dense: bool) -> Tensor:
    p = (config.scaling_factor * shares(logits, chosen, config.score_function, config.normalizes(top_k))).float()
    if dense:
        return p.masked_fill(~chosen, 0)
    packed = p.new_zeros(len(p), top_k + 1).scatter(1, _slots(chosen, top_k), p)[:, :top_k]
    return torch.where(chosen.sum(1, keepdim=True) > top_k, torch.nan, packed).contiguous()


def empty_choice(
    logits: Tensor, top_k: int, _: RouterConfig, bias: Tensor | None, dense: bool, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    bitmap = logits.new_empty(logits.shape[0], cdiv(logits.shape[1], 8), dtype=torch.uint8)
    return bitmap, logits.new_empty(logits.shape) if dense else empty_weights(logits, bitmap, top_k)


def empty_weights(logits: Tensor, bitmap: Tensor | None, top_k: int, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape if bitmap is None else (logits.shape[0], top_k), dtype=torch.float32)


@with_kernel(empty_choice)
def top_k_forward(
    logits: Tensor, top_k: int, config: RouterConfig, bias: Tensor | None = None, dense: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Choose each token's `top_k` experts, and return the bitmap and the weights. `bias` is float32 [E]."""
    scores = logits.float()
    if config.use_pre_softmax or config.score_function != "softmax":
        scores = score(logits, config.score_function).float() + (0 if bias is None else bias)
    allowed = torch.ones_like(logits, dtype=torch.bool)
    if limit := config.group_limit(top_k):
        groups, winners, width = limit
        totals = scores.unflatten(1, (groups, -1)).topk(width).values.sum(-1)
        allowed = choose(totals, allowed[:, :groups], winners).repeat_interleave(logits.shape[1] // groups, dim=1)
    # Scores keep the order of the logits, and choosing by those does not depend on how a device rounds exp.
    chosen = choose(logits.float() if bias is None else scores, allowed, top_k)
    chosen = chosen if mask is None else chosen & mask[:, None]
    weights = _weights(logits, chosen, top_k, config, dense)
    return bytemap_to_bitmap(chosen), weights.to(logits.dtype) if dense else weights


@with_kernel(empty_weights)
def weigh(logits: Tensor, bitmap: Tensor | None, top_k: int, config: RouterConfig) -> Tensor:
    """The weights of the experts in `bitmap`, or with None, float32 [T, E] weights of all experts.

    A row with more than `top_k` bits gets NaN.
    """
    return _weights(logits, _chosen(logits, bitmap), top_k, config, bitmap is None)


def _empty_gradient(
    logits: Tensor, bitmap: Tensor | None, d_weights: Tensor, top_k: int, config: RouterConfig, dense: bool,
    mask: Tensor | None = None, addend: Tensor | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return logits.new_empty(logits.shape, dtype=dtype)


@with_kernel(_empty_gradient)
def weights_backward(
    logits: Tensor, bitmap: Tensor | None, d_weights: Tensor, top_k: int, config: RouterConfig, dense: bool,
    mask: Tensor | None = None, addend: Tensor | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Return the logits' gradient, given that of the weights from `top_k_forward` or `weigh`.

    `addend` [T, E] is their gradient from elsewhere. The sum is rounded to `dtype`, by default the logits' own.
    """
    chosen, rule = _chosen(logits, bitmap), (config.score_function, config.normalizes(top_k))
    p = shares(logits, chosen, *rule)
    given = d_weights if dense else F.pad(d_weights, (0, 1)).gather(1, _slots(chosen, top_k))
    d_p = given.double().masked_fill(~chosen, 0) * config.scaling_factor
    d_logits = shares_backward(logits, p, d_p, *rule)
    d_logits = d_logits if addend is None else d_logits + addend
    return (d_logits if mask is None else d_logits.masked_fill(~mask[:, None], 0)).to(dtype or logits.dtype)
