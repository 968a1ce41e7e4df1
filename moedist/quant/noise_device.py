"""The hash of noise.py in Triton. Unlike Philox it needs no exchange between the elements that one draw serves."""

import triton
import triton.language as tl

from moedist.quant.noise import MULTIPLIERS

FIRST, SECOND = (tl.constexpr(multiplier) for multiplier in MULTIPLIERS)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x * FIRST
    return (x ^ x >> 16) * SECOND


@triton.jit
def noise_at(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """16 random bits for rows [R, 1] and columns [1, C]."""
    key = _scramble(_scramble(row.to(tl.uint32) + tl.load(seed).to(tl.uint32)) + tl.load(seed + 1).to(tl.uint32))
    return (_scramble(key + column.to(tl.uint32)) >> 16).to(tl.int32)
