"""Quantization of a stack of expert weights, each matrix with its own outer scale."""

from torch import Tensor

from moedist.backend import with_kernel
from moedist.quant.encode import amax_per_group, encode
from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.outer import Outer


@with_kernel
def encode_stack(x: Tensor, outputs: Outputs) -> Encoded:
    """Contiguous x [G, N, K], rounded to nearest. `outputs` has plain scales or none."""
    return encode(x, outputs, None, Outer.of(amax_per_group(x, None), outputs.format))
