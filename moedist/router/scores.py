"""The score functions, and the shares of a token's weight that follow from them. Their Triton side is scores_device.py.

They run in float64: in float32 a CPU's vector and scalar code round exp differently, so equal logits would not tie.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-20  # added to a sum of sigmoid or sqrtsoftplus scores


class Elementwise(NamedTuple):
    """A positive, rising function of one logit, and the slope of its logarithm."""

    score: Callable[[Tensor], Tensor]
    log_slope: Callable[[Tensor], Tensor]


def _softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)


# Every function in `config.SCORE_FUNCTIONS` except softmax.
ELEMENTWISE = {
    "sigmoid": Elementwise(torch.sigmoid, lambda x: (-x).sigmoid()),
    "sqrtsoftplus": Elementwise(lambda x: _softplus(x).sqrt(), lambda x: x.sigmoid() / (2 * _softplus(x))),
}


def score(logits: Tensor, function: str) -> Tensor:
    x = logits.double()
    return x.softmax(-1) if function == "softmax" else ELEMENTWISE[function].score(x)


def shares(logits: Tensor, chosen: Tensor, function: str, normalize: bool) -> Tensor:
    """Return the routing weights before scaling: the scores, divided by the chosen experts' sum if `normalize`.

    They are zero off the chosen set, except for a softmax over all experts, whose gradient reaches all of them.
    """
    if function == "softmax":
        over = chosen if normalize else torch.ones_like(chosen)
        return score(logits.masked_fill(~over, -torch.inf), function).masked_fill(~over, 0)
    scores = score(logits, function).masked_fill(~chosen, 0)
    return scores / (scores.sum(-1, keepdim=True) + EPSILON) if normalize else scores


def shares_backward(logits: Tensor, p: Tensor, d_p: Tensor, function: str, normalize: bool) -> Tensor:
    """Return the logits' gradient from that of the shares p. It uses the slope of the log score, which is finite."""
    if normalize or function == "softmax":
        d_p = d_p - (p * d_p).sum(-1, keepdim=True)
    if function == "softmax":
        return p * d_p
    x = logits.double().clamp_min(-40)  # where the slopes have reached their limits
    return p * d_p * ELEMENTWISE[function].log_slope(x)
