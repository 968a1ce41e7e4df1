"""Adding up the rows that `routed_gemm` gives for each token."""

import torch
from torch import Tensor

from moedist.router.maps import bitmap_to_bytemap
from moedist.runtime.kernels import with_kernel


@with_kernel()
def sum_slots(rows: Tensor, bitmap: Tensor, experts: int) -> Tensor:
    """Sum contiguous rows [T, k, H] to [T, H] in float32. A token's empty slots, which come last, are not read."""
    used = torch.arange(rows.shape[1], device=rows.device) < bitmap_to_bytemap(bitmap, experts).sum(1, keepdim=True)
    return torch.where(used[..., None], rows, 0).sum(1, dtype=torch.float32).to(rows.dtype)
