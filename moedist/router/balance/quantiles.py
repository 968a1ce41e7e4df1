"""The histogram from which quantile balancing sets each expert's bias."""

import torch
from torch import Tensor

from moedist.router.scores import score


def count_required_biases(histogram: Tensor, bounds: Tensor, logits: Tensor, bias: Tensor, top_k: int) -> None:
    """Add to the int32 `histogram` [E, bins] the bias that each expert needs to be chosen by each token.

    That is the token's (k + 1)-th best biased score, less the expert's own sigmoid score. The bins divide `bounds` [2]
    evenly. The outermost bins also take all that lies beyond them, and the first takes NaN. The host does not wait.
    """
    scores, bins = score(logits.detach(), "sigmoid").float(), histogram.shape[1]
    required = (scores + bias).topk(top_k + 1).values[:, -1:] - scores
    low, high = bounds.detach()
    index = ((required - low) * (bins / (high - low))).nan_to_num(0).clamp(0, bins - 1).long().T
    histogram.scatter_add_(1, index, torch.ones_like(index, dtype=torch.int32))
