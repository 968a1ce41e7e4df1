"""The balancing losses of one forward, and the way that their gradient joins the backward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.config import MoEConfig
from moedist.router.maps import bitmap_to_bytemap
from moedist.router.route import normalized_scores


def _auxiliary(scores: Tensor, counts: Tensor, top_k: int) -> Tensor:
    """E / (k · N²) · Σₑ nₑ Pₑ along the last axis, from summed scores P and counts n. N is Σ n / k."""
    pairs = counts.sum(-1).clamp_min(1)
    return (scores * (counts * (counts.shape[-1] * top_k) / pairs.square()[..., None])).sum(-1)


def balancing_losses(
    logits: Tensor,
    bitmap: Tensor,
    real: Tensor | None,
    sequences: tuple[int, int],
    config: MoEConfig,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """The losses that `config.balance.losses` names, times their coefficients, for logits [T, E].

    `bitmap` holds each real token's k largest logits. `sequences` is their number and length. The mean over `group` of
    the global loss is what one process would get for all ranks' tokens, which is what averaged gradients need.
    """
    balance, top_k, losses = config.balance, config.top_k, []
    if balance.aux_loss or balance.sequence_aux_loss or balance.global_aux_loss:
        scores = normalized_scores(logits, config.router.score_function)
        scores = (scores if real is None else scores * real[:, None]).unflatten(0, sequences).sum(1)
        counts = bitmap_to_bytemap(bitmap, config.num_experts).unflatten(0, sequences).sum(1, dtype=torch.float32)
    if balance.aux_loss:
        losses.append(balance.aux_loss * _auxiliary(scores.sum(0), counts.sum(0), top_k))
    if balance.sequence_aux_loss:
        losses.append(balance.sequence_aux_loss * _auxiliary(scores, counts, top_k).sum() / _count(counts.any(1)))
    if balance.global_aux_loss:
        total, ranks = counts.sum(0), 1
        if group is not None:
            dist.all_reduce(total, group=group)
            ranks = group.size()
        losses.append(balance.global_aux_loss * ranks * _auxiliary(scores.sum(0), total, top_k))
    if balance.z_loss:
        squares = logits.logsumexp(1).square()
        mean = squares.sum() / max(len(squares), 1) if real is None else (squares * real).sum() / _count(real)
        losses.append(balance.z_loss * mean)
    return torch.stack(losses)


def _count(marked: Tensor) -> Tensor:
    return marked.sum().clamp_min(1)


class WithLosses(torch.autograd.Function):
    """The routing weights, whose backward also starts that of the losses, as if `scale` × their sum were added."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, losses: Tensor, scale: Tensor) -> Tensor:
        ctx.scale, ctx.count = scale, len(losses)  # not a saved tensor: it may be set between forward and backward
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor, Tensor, None]:
        return d_weights, ctx.scale.expand(ctx.count), None
