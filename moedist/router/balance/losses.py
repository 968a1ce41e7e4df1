"""The balancing losses of one forward."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.config import MoEConfig
from moedist.router.maps import bitmap_to_bytemap
from moedist.router.route import normalized_scores
from moedist.runtime import compat


def _auxiliary(scores: Tensor, counts: Tensor, top_k: int) -> Tensor:
    """Compute E / (k · N²) · Σₑ nₑ Pₑ along the last axis, from summed scores P and counts n. N is Σ n / k."""
    pairs = counts.sum(-1).clamp_min(1)
    return (scores * (counts * (counts.shape[-1] * top_k) / pairs.square()[..., None])).sum(-1)


def _auxiliary_losses(scores: Tensor, counts: Tensor, config: MoEConfig, group: str | None) -> Iterator[Tensor]:
    """The auxiliary losses that are on, from each sequence's summed scores and counts, both [B, E]."""
    balance, top_k = config.balance, config.top_k
    if balance.aux_loss:
        yield balance.aux_loss * _auxiliary(scores.sum(0), counts.sum(0), top_k)
    if balance.sequence_aux_loss:
        yield balance.sequence_aux_loss * _auxiliary(scores, counts, top_k).sum() / _count(counts.any(1))
    if balance.global_aux_loss:
        total = F.pad(counts.sum(0), (0, 1), value=1)  # the extra entry counts the ranks
        if group is not None:
            total = compat.summed_over(group, total)
        yield balance.global_aux_loss * total[-1] * _auxiliary(scores.sum(0), total[:-1], top_k)


def balancing_losses(
    logits: Tensor,
    bitmap: Tensor,
    mask: Tensor | None,
    sequences: tuple[int, int],
    config: MoEConfig,
    group: str | None,
) -> Tensor:
    """The losses that `config.balance.losses` names, times their coefficients, for logits [T, E].

    `bitmap` holds each unmasked token's k largest logits. `sequences` is the number of sequences and their length.
    The mean of the global loss over the ranks of the named `group` is what one process would get for all their tokens,
    as DDP needs.
    """
    balance = config.balance
    losses: list[Tensor] = []
    if balance.aux_loss or balance.sequence_aux_loss or balance.global_aux_loss:
        scores = normalized_scores(logits, config.router.score_function)
        scores = (scores if mask is None else scores * mask[:, None]).unflatten(0, sequences).sum(1)
        counts = bitmap_to_bytemap(bitmap, config.num_experts).unflatten(0, sequences).sum(1, dtype=torch.float32)
        losses = list(_auxiliary_losses(scores, counts, config, group))
    if balance.z_loss:
        squares = logits.logsumexp(1).square()
        mean = squares.sum() / max(len(squares), 1) if mask is None else (squares * mask).sum() / _count(mask)
        losses.append(balance.z_loss * mean)
    return torch.stack(losses)


def _count(marked: Tensor) -> Tensor:
    return marked.sum().clamp_min(1)
