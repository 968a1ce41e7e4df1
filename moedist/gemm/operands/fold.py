"""Per-row factors of a wgrad, which lie along its sum, split into a part for one operand and a part for the result."""

import torch
from torch import Tensor

from moedist.quant.groups import Groups, group_amax
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda _, __, ___, weights, groups: (torch.empty_like(weights), weights.new_empty(len(groups))))
def fold_factors(
    token_scales: Tensor, source: Tensor, row_scales: Tensor, weights: Tensor, groups: Groups
) -> tuple[Tensor, Tensor]:
    """Return r / m [rows] and m [G], where r = token_scales[source] · row_scales · weights.

    m is the power of two at or above a group's largest |r|. An operand's rows can take r / m without overflow, however
    small or large the gradients are, and they round alike whichever rows share their group, as on a mesh's replicas.
    """
    factors = token_scales.index_select(0, source) * row_scales * weights
    peaks = group_amax(factors, groups)
    peaks = torch.where(peaks < 2.0**127, (peaks.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32), peaks)
    spread = groups.spread(peaks)
    return torch.where(spread > 0, factors / spread, 0), peaks
