"""The balancing losses of one forward, and their gradient.

p is a token's scores, normalized over all experts. An auxiliary loss is E / (k · N²) · Σₑ nₑ Σₜ p[t, e] over N tokens,
of which nₑ have expert e among their k largest logits. It is linear in p, so the forward finds the slopes too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moedist.router.maps import bitmap_to_bytemap
from moedist.router.scores import shares, shares_backward
from moedist.runtime.kernels import with_kernel


class LossRule(NamedTuple):
    """The coefficients in the order of `config.LOSSES`, with zero for a loss that is off, and the score function."""

    aux: float
    sequence_aux: float
    global_aux: float
    z: float
    function: str


class Slopes(NamedTuple):
    """The derivatives of the losses' sum, all float32.

    shared: [E], by any token's p, without the sequences' loss.
    factors: [2], by a sequence's own loss, and by a token's squared logsumexp.
    sequences: [B, E], of each sequence's own auxiliary loss by the p of its tokens. None if that loss is off.
    """

    shared: Tensor
    factors: Tensor
    sequences: Tensor | None = None


def empty_losses(logits: Tensor, rule: LossRule, sequences: int, *_: object) -> tuple[Tensor, Slopes]:
    by_sequence = logits.new_empty(sequences, logits.shape[1]) if rule.sequence_aux else None
    slopes = Slopes(logits.new_empty(logits.shape[1]), logits.new_empty(2), by_sequence)
    return logits.new_empty(sum(coefficient != 0 for coefficient in rule[:-1])), slopes


def _auxiliary_slopes(counts: Tensor, top_k: int) -> Tensor:
    """E / (k · N²) · nₑ along the last axis, where N is Σ n / k."""
    return counts * (counts.shape[-1] * top_k) / counts.sum(-1, keepdim=True).clamp_min(1).square()


def _normalized(logits: Tensor, function: str) -> Tensor:
    return shares(logits, torch.ones_like(logits, dtype=torch.bool), function, True)


def _unmasked(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else rows.masked_fill(~mask[:, None], 0)


@with_kernel(empty_losses)
def balancing_losses(
    logits: Tensor, rule: LossRule, sequences: int, length: int, top_k: int, bitmap: Tensor, mask: Tensor | None,
    global_counts: Tensor | None,
) -> tuple[Tensor, Slopes]:  # fmt: skip
    """The losses that are on, times their coefficients, for contiguous float32 logits [`sequences` · `length`, E].

    `bitmap` holds each unmasked token's k largest logits. `global_counts` [E + 1] is n summed over the ranks, and then
    their number, or None on one rank. The mean of the global loss over those ranks is what one process would get for
    all their tokens, as DDP needs.
    """
    scores = _unmasked(_normalized(logits, rule.function), mask).unflatten(0, (sequences, length)).sum(1)
    counts = bitmap_to_bytemap(bitmap, logits.shape[1]).unflatten(0, (sequences, length)).sum(1, dtype=torch.float64)
    own = over_ranks = _auxiliary_slopes(counts.sum(0), top_k)
    if global_counts is not None:
        over_ranks = global_counts[-1] * _auxiliary_slopes(global_counts[:-1].double(), top_k)
    by_sequence = _auxiliary_slopes(counts, top_k)
    per_sequence = rule.sequence_aux / counts.any(1).sum().clamp_min(1).double()
    per_square = rule.z / (counts.sum() / top_k).clamp_min(1)
    losses = [
        rule.aux * (scores * own).sum(),
        per_sequence * (scores * by_sequence).sum(),
        rule.global_aux * (scores * over_ranks).sum(),
        per_square * _unmasked(logits.double().logsumexp(1, keepdim=True), mask).square().sum(),
    ]
    shared, factors = rule.aux * own + rule.global_aux * over_ranks, torch.stack([per_sequence, per_square])
    slopes = Slopes(shared.float(), factors.float(), by_sequence.float() if rule.sequence_aux else None)
    return torch.stack([loss for loss, on in zip(losses, rule, strict=False) if on]).float(), slopes


@with_kernel(lambda logits, *_: logits.new_empty(logits.shape))
def losses_backward(
    logits: Tensor, function: str, z: bool, length: int, mask: Tensor | None, slopes: Slopes, scale: Tensor
) -> Tensor:
    """The logits' gradient of `scale` times the losses' sum. `z` says whether the z-loss is among them."""
    d_p, (per_sequence, per_square) = slopes.shared.double(), slopes.factors.double()
    if slopes.sequences is not None:
        d_p = d_p + per_sequence * slopes.sequences.double().repeat_interleave(length, 0)
    d_logits = shares_backward(logits, _normalized(logits, function), d_p, function, True)
    if z:
        d_logits += 2 * per_square * logits.double().logsumexp(1, keepdim=True) * logits.double().softmax(1)
    return _unmasked(scale * d_logits, mask).float()
