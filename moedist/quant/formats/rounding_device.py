"""The hash of rounding.py in Triton."""

import triton
import triton.language as tl

from moedist.quant.formats.arithmetic_device import BLOCK
from moedist.quant.formats.floats import NOISE_BITS
from moedist.quant.formats.rounding import MULTIPLIERS

FIRST, SECOND = (tl.constexpr(multiplier) for multiplier in MULTIPLIERS)
SPARE_BITS = tl.constexpr(32 - NOISE_BITS)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32) * FIRST
    x = (x ^ x >> 16) * SECOND
    return x ^ x >> 15


@triton.jit
def noise_at(seed: tl.tensor, row: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The random bits for each value [T, 16] of these blocks."""
    key = _scramble(_scramble(row + tl.load(seed)) + tl.load(seed + 1).to(tl.uint32))
    odd = _scramble(tl.arange(0, BLOCK) + 1) | 1
    return (_scramble(key + block.to(tl.uint32))[:, None] * odd[None, :] >> SPARE_BITS).to(tl.int32)
