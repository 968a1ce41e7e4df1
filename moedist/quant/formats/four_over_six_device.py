"""Four-over-six in Triton, with the results of `_four_or_six` in arithmetic.py."""

import triton
import triton.language as tl

from moedist.quant.formats import NVFP4_4OVER6
from moedist.quant.formats.floats_device import E2M1_MAX, FLT_MAX, nearest_e2m1, round_e4m3

assert NVFP4_4OVER6.outer_max == 1536
# 1 / 1536 as a sum of two float32 numbers. A third of a float32 is never near a tie, so multiplying by it is dividing.
RECIPROCAL = tl.constexpr(0xAAAAAA * 2.0**-34)
REMAINDER = tl.constexpr(1 / 1536 - RECIPROCAL.value)


@triton.jit
def _add_in_order(total: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Add the columns of x [T, C] to `total` [T], from left to right."""
    if x.shape[1] == 1:
        total += tl.reshape(x, total.shape)
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        total = _add_in_order(_add_in_order(total, first), second)
    return total


@triton.jit
def _sum_over_rows(x: tl.tensor) -> tl.tensor:
    """Give each thread of 16 rows of blocks their sum, found by adding the lower half to the upper four times."""
    total = x
    for _ in tl.static_range(4):
        total = tl.sum(tl.reshape(total, (2, total.shape[0] // 2)), 0)
    return tl.reshape(tl.broadcast_to(total[None, :], (16, total.shape[0])), x.shape)


@triton.jit
def _candidate(magnitudes: tl.tensor, scales: tl.tensor, outer: tl.tuple, SQUARE: tl.constexpr) -> tl.tuple:
    rounded = nearest_e2m1(magnitudes * tl.minimum(tl.div_rn(1.0, scales * outer[1]), FLT_MAX)[:, None])
    values = rounded * scales[:, None] * tl.broadcast_to(outer[2], scales.shape)[:, None]
    difference = tl.fma(values, RECIPROCAL, values * REMAINDER) - magnitudes
    error = _add_in_order(tl.zeros_like(scales), difference * difference)
    return rounded, _sum_over_rows(error) if SQUARE else error


@triton.jit
def four_or_six(x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple, SQUARE: tl.constexpr) -> tl.tuple:
    """The value of each block's scale, and the magnitudes of its codes. With SQUARE, 16 rows choose together."""
    exact = tl.div_rn(block_amax, E2M1_MAX) * outer[0]
    four, six = round_e4m3(exact * 1.5), round_e4m3(exact)
    to_four, four_error = _candidate(tl.abs(x), four, outer, SQUARE)
    to_six, six_error = _candidate(tl.abs(x), six, outer, SQUARE)
    better = four_error < six_error
    return tl.where(better, four, six), tl.where(better[:, None], to_four, to_six)
