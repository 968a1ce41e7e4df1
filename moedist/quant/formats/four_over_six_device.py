"""Four-over-six in Triton, with the results of `_four_or_six` in arithmetic.py.

The reference's errors would double a quantizer's instructions. A cheaper estimate therefore makes the choice, and a
program computes them only if the estimate leaves one of its blocks in doubt.
"""

import triton
import triton.language as tl

from moedist.quant.formats import NVFP4_4OVER6
from moedist.quant.formats.floats_device import E2M1_MAX, FLT_MAX, nearest_e2m1, round_e4m3

assert NVFP4_4OVER6.outer_max == 1536
# 1 / 1536 as a sum of two float32 numbers. A third of a float32 is never near a tie, so multiplying by it is dividing.
RECIPROCAL = tl.constexpr(0xAAAAAA * 2.0**-34)
REMAINDER = tl.constexpr(1 / 1536 - RECIPROCAL.value)


@triton.jit
def _add_squares(total: tl.tensor, x: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    """Add the squares of the columns of x [T, C] to `total` [T], from left to right."""
    if x.shape[1] == 1:
        column = tl.reshape(x, total.shape)
        total = tl.fma(column, column, total) if FUSED else total + column * column
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        total = _add_squares(_add_squares(total, first, FUSED), second, FUSED)
    return total


@triton.jit
def _sum_over_rows(x: tl.tensor) -> tl.tensor:
    """Give each thread of 16 rows of blocks their sum, found by adding the lower half to the upper four times."""
    total = x
    for _ in tl.static_range(4):
        total = tl.sum(tl.reshape(total, (2, total.shape[0] // 2)), 0)
    return tl.reshape(tl.broadcast_to(total[None, :], (16, total.shape[0])), x.shape)


@triton.jit
def _error(
    magnitudes: tl.tensor, rounded: tl.tensor, scales: tl.tensor, outer_amax: tl.tensor, SQUARE: tl.constexpr
) -> tl.tensor:
    """Each block's squared error, with the reference's roundings."""
    values = rounded * scales[:, None] * tl.broadcast_to(outer_amax, scales.shape)[:, None]
    difference = tl.fma(values, RECIPROCAL, values * REMAINDER) - magnitudes
    error = _add_squares(tl.zeros_like(scales), difference, False)
    return _sum_over_rows(error) if SQUARE else error


@triton.jit
def _candidate(magnitudes: tl.tensor, scales: tl.tensor, outer_scale: tl.tensor) -> tl.tuple:
    """The codes' magnitudes with these scales, and an estimate of their squared error, in units of D²."""
    exact = magnitudes * tl.minimum(tl.div_rn(1.0, scales * outer_scale), FLT_MAX)[:, None]
    rounded = nearest_e2m1(exact)
    return rounded, _add_squares(tl.zeros_like(scales), exact - rounded, True) * (scales * scales)


@triton.jit
def four_or_six(x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple, SQUARE: tl.constexpr) -> tl.tuple:
    """The value of each block's scale, and the magnitudes of its codes. With SQUARE, 16 rows choose together."""
    magnitudes, exact = tl.abs(x), tl.div_rn(block_amax, E2M1_MAX) * outer[0]
    four, six = round_e4m3(exact * 1.5), round_e4m3(exact)
    to_four, four_estimate = _candidate(magnitudes, four, outer[1])
    to_six, six_estimate = _candidate(magnitudes, six, outer[1])
    # A value's two errors differ by at most 8 roundings of it. Over 16 values that stays within this margin, unless a
    # square leaves float32's range. About one block in 5,000 is that close.
    margin = (four_estimate + six_estimate) * 2.0**-15 + exact * exact * 2.0**-15
    in_range = (six > 0) & (block_amax > 2.0**-40) & (block_amax < 2.0**60)
    is_clear = (four == six) | in_range & (tl.abs(four_estimate - six_estimate) > margin)
    better = four_estimate < six_estimate
    if SQUARE or tl.min(is_clear.to(tl.int32), 0) == 0:
        four_error = _error(magnitudes, to_four, four, outer[2], SQUARE)
        better = four_error < _error(magnitudes, to_six, six, outer[2], SQUARE)
    return tl.where(better, four, six), tl.where(better[:, None], to_four, to_six)
