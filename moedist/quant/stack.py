"""Quantization of a stack of expert weights, each matrix with its own outer scale."""

import torch
from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant.encode import encode, row_amax
from moedist.quant.encoded import Encoded, Outputs


@with_kernel
def encode_stack(x: Tensor, operand: torch.dtype, keep: bool) -> Encoded:
    """Contiguous x [G, N, K] as an operand, and if `keep` as codes with plain scales too. Rounds to nearest."""
    return encode(x, Outputs("plain" if keep else None, operand), amax=row_amax(x).amax(-1))
