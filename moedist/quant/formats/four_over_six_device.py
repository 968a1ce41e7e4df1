"""Four-over-six in Triton, with the results of `_four_or_six` in arithmetic.py.

These quantizers are bound by their instructions, which the reference's steps would double. `quickly` therefore takes
every shortcut that ordinary values allow, and a program follows the reference only if that leaves a block in doubt.
"""

import triton
import triton.language as tl

from moedist.quant.formats import NVFP4_4OVER6, arithmetic
from moedist.quant.formats.floats_device import (
    E2M1_MAX,
    FLT_MAX,
    SIGN,
    as_float,
    as_int,
    encode_e4m3,
    nearest_e2m1,
    round_e4m3,
)
from moedist.runtime.kernels.shapes_device import halves

OUTER_MAX, E4M3_NAN = tl.constexpr(NVFP4_4OVER6.outer_max), tl.constexpr(arithmetic.E4M3_NAN)
UNIT = tl.constexpr(2.0**19)  # rounded magnitudes are held as this many times their value; see `_candidate`


@triton.jit
def _divide(x: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Multiply by the reciprocal in two parts. A third of a float32 is never near a tie, so this rounds as dividing."""
    tl.static_assert(DIVISOR == 6 or DIVISOR == 1536)
    LEADING: tl.constexpr = 0xAAAAAA * 2.0**-25 * (3 / DIVISOR)
    return tl.fma(x, LEADING, x * (2.0**-24 / DIVISOR))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tuple:
    """Two steps of Newton's method, which have no branch, and whether they are sure to round as a division does.

    They are unless every bit of the fraction is set. A test tries all fractions.
    """
    root = tl.rsqrt(x)
    estimate = root * root
    for _ in tl.static_range(2):
        estimate = tl.fma(estimate, tl.fma(x * -1.0, estimate, 1.0), estimate)
    return estimate, ~as_int(x) & 0x7FFFFF != 0


@triton.jit
def _add_squares(total: tl.tensor, x: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    """Add the squares of the columns of x [T, C] to `total` [T], from left to right."""
    if x.shape[1] == 1:
        column = tl.reshape(x, total.shape)
        total = tl.fma(column, column, total) if FUSED else total + column * column
    else:
        first, second = halves(x)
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
def _rounded(x: tl.tensor, scales: tl.tensor, outer: tl.tuple) -> tl.tensor:
    return nearest_e2m1(tl.abs(x) * tl.minimum(tl.div_rn(1.0, scales * outer[1]), FLT_MAX)[:, None])


@triton.jit
def _error(x: tl.tensor, scales: tl.tensor, outer: tl.tuple, SQUARE: tl.constexpr) -> tl.tensor:
    """Each block's squared error, with the reference's roundings."""
    values = _rounded(x, scales, outer) * scales[:, None] * tl.broadcast_to(outer[2], scales.shape)[:, None]
    error = _add_squares(tl.zeros_like(scales), _divide(values, OUTER_MAX) - tl.abs(x), False)
    return _sum_over_rows(error) if SQUARE else error


@triton.jit
def as_the_reference(x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple, SQUARE: tl.constexpr) -> tl.tuple:
    exact = tl.div_rn(block_amax, E2M1_MAX) * outer[0]
    four, six = round_e4m3(exact * 1.5), round_e4m3(exact)
    scales = tl.where(_error(x, four, outer, SQUARE) < _error(x, six, outer, SQUARE), four, six)
    return scales, _rounded(x, scales, outer) * UNIT


@triton.jit
def _candidate(x: tl.tensor, block_amax: tl.tensor, scales: tl.tensor, outer: tl.tuple) -> tl.tuple:
    """The rounded magnitudes with these scales, an estimate of their squared error, and whether both hold.

    Taking away a big number and adding it again rounds to that number's last bit. For a magnitude t below 7, that of
    2²² · (t² / 8 + 1.5625) is e2m1's step: it doubles at 1.87 and at 4.42, where both steps give the same result. In
    units of 2⁻¹⁹ that is one multiply-add.
    """
    inverse, certain = reciprocal(tl.maximum(scales * (outer[1] * (1 / UNIT)), 2.0**-80))
    exact = tl.abs(x) * inverse[:, None]
    big = tl.fma(exact, exact, 1.5625 * 2.0**22 * UNIT)
    rounded = (exact - big) + big
    estimate = _add_squares(tl.zeros_like(scales), exact - rounded, True) * (scales * scales)
    return rounded, estimate, certain & (block_amax * inverse < 7 * UNIT)


@triton.jit
def quickly(x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple) -> tl.tuple:
    """What `as_the_reference` gives, and the blocks for which that is certain."""
    exact = _divide(block_amax, E2M1_MAX) * outer[0]
    four, six = round_e4m3(exact * 1.5), round_e4m3(exact)
    to_four, four_estimate, four_holds = _candidate(x, block_amax, four, outer)
    to_six, six_estimate, six_holds = _candidate(x, block_amax, six, outer)
    # A value's two errors differ by at most 8 roundings of it. Over 16 values that stays within this margin, unless a
    # square leaves float32's range. About one block in 5,000 is that close.
    margin = tl.fma(exact * UNIT, exact * UNIT, four_estimate + six_estimate) * 2.0**-15
    in_range = four_holds & six_holds & (block_amax > 2.0**-40) & (block_amax < 2.0**60)
    certain = (block_amax == 0) | in_range & ((four == six) | (tl.abs(four_estimate - six_estimate) > margin))
    better = four_estimate < six_estimate
    return tl.where(better, four, six), tl.where(better[:, None], to_four, to_six), certain


@triton.jit
def _append_top_nibbles(word: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Shift the top four bits of each column of `bits` [T, C] into `word` [T, 1], the last column first."""
    if bits.shape[1] == 1:
        word = word << 4 | bits >> 28
    else:
        first, second = halves(bits)
        word = _append_top_nibbles(_append_top_nibbles(word, second), first)
    return word


@triton.jit
def _word(rounded: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Pack eight codes [T, 8]. Magnitudes and signs go apart, at one instruction each."""
    at = 4 * tl.arange(0, 8)[None, :] - 22
    small = (rounded * (2.0**-126 / UNIT)).to(tl.uint32, bitcast=True)  # its only bits are the code, from bit 22 on
    magnitudes = tl.sum(small << tl.maximum(at, 0) >> tl.maximum(-at, 0), 1)
    signs = _append_top_nibbles(tl.zeros((x.shape[0], 1), tl.uint32), x.to(tl.uint32, bitcast=True))
    return (magnitudes | tl.reshape(signs, magnitudes.shape) & 0x88888888).to(tl.int32)


@triton.jit
def encoded(x: tl.tensor, block_amax: tl.tensor, scales: tl.tensor, rounded: tl.tensor) -> tl.tuple:
    """The results of `encode` in arithmetic_device.py, from the chosen scales and magnitudes."""
    magnitudes, signs = halves(rounded), halves(x)
    words = tl.join(_word(magnitudes[0], signs[0]), _word(magnitudes[1], signs[1]))
    scale_bytes = tl.where(block_amax <= FLT_MAX, encode_e4m3(scales), E4M3_NAN)
    return words, scale_bytes, as_float(as_int(rounded) | as_int(x) & SIGN), scales * (1 / UNIT)


@triton.jit
def four_or_six(x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple, SQUARE: tl.constexpr) -> tl.tuple:
    """Choose, with a vote of the program's threads, and encode. With SQUARE, 16 rows choose together."""
    if SQUARE:
        scales, rounded = as_the_reference(x, block_amax, outer, True)
    else:
        scales, rounded, certain = quickly(x, block_amax, outer)
        if tl.min(certain.to(tl.int32), 0) == 0:
            scales, rounded = as_the_reference(x, block_amax, outer, False)
    return encoded(x, block_amax, scales, rounded)
