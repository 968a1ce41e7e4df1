"""The narrow floats of floats.py in Triton.

Quantizing kernels are bound by instruction issue as much as by memory, which is what the bit tricks are for. e4m3 is
converted without its type, which older GPUs lack.
"""

import triton
import triton.language as tl

from moedist.quant.formats import floats

E2M1_MAX = tl.constexpr(floats.E2M1_MAX)
E4M3_MAX = tl.constexpr(floats.E4M3_MAX)
FLT_MAX = tl.constexpr(floats.FLT_MAX)
SIGN = tl.constexpr(-(1 << 31))
SIGN_AND_CODE = tl.constexpr(-(1 << 31) | 7 << 22)
SIGN_AND_E4M3 = tl.constexpr(-(1 << 31) | 0x7F << 20)


@triton.jit
def as_int(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The maximum, or NaN if either is: `tl.max` and plain `tl.maximum` drop NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.reduce(tl.abs(x), AXIS, larger)


@triton.jit
def _binade(x: tl.tensor, LOWEST: tl.constexpr) -> tl.tensor:
    """The power of two at or below max(|x|, LOWEST)."""
    return as_float(as_int(tl.maximum(tl.abs(x), LOWEST)) & 0x7F800000)


@triton.jit
def _round(x: tl.tensor, MANTISSA_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr) -> tl.tensor:
    """Round to a narrow float, by adding and taking away a number whose last bit is that float's step at x."""
    BIG: tl.constexpr = 1.5 * 2.0 ** (23 - MANTISSA_BITS)
    binade = _binade(x, SMALLEST_NORMAL)
    return tl.fma(binade, -BIG, tl.fma(binade, BIG, x))


@triton.jit
def round_e4m3(magnitude: tl.tensor) -> tl.tensor:
    return _round(tl.minimum(magnitude, E4M3_MAX), 3, 2.0**-6)


@triton.jit
def encode_e4m3(rounded: tl.tensor) -> tl.tensor:
    """The e4m3 byte of a rounded magnitude. The exponent biases differ by 120, and that shift aligns subnormals too."""
    return as_int(rounded * 2.0**-120) >> 20


@triton.jit
def decode_e4m3(words: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """Decode one e4m3 byte of each int32. The byte for NaN comes out as 480."""
    return as_float((words << (24 - 8 * byte)) >> 4 & SIGN_AND_E4M3) * 2.0**120


@triton.jit
def decode_e8m0(scales: tl.tensor) -> tl.tensor:
    """Decode each byte to 2^(byte − 127). Unlike in the reference, 255 gives inf."""
    return as_float(tl.maximum(scales << 23, 1 << 22))


@triton.jit
def nearest_e2m1(magnitude: tl.tensor) -> tl.tensor:
    """As `_round`, with the value for its binade. That is taken away first, so that the step can only get finer."""
    a = tl.minimum(magnitude, E2M1_MAX)
    large = tl.maximum(a, 1 + 2.0**-20)
    return tl.fma(large, 2.0**22, tl.fma(large, -(2.0**22), a))


@triton.jit
def _code(small: tl.tensor) -> tl.tensor:
    return (small.to(tl.uint32) * 65 >> 28).to(tl.int32)  # × 65 puts a copy of the code beside the sign


@triton.jit
def round_e2m1(x: tl.tensor, noise: tl.tensor) -> tl.tuple:
    """Each value's int32 code, and what that code stands for; `noise` may be None.

    In a float32 that is 2¹²⁶ times too small, bits 22 to 24 are the code, and those below are the fraction to the next.
    """
    if noise is None:
        values = as_float(as_int(nearest_e2m1(tl.abs(x))) | as_int(x) & SIGN)
        codes = _code(as_int(values * 2.0**-126))
    else:
        small = (as_int(tl.minimum(tl.abs(x), E2M1_MAX) * 2.0**-126) + noise) & SIGN_AND_CODE | as_int(x) & SIGN
        codes, values = _code(small), as_float(small) * 2.0**126
    return codes, values


@triton.jit
def decode_e2m1(words: tl.tensor, nibble: tl.tensor) -> tl.tensor:
    """The value of one code of each int32: with its magnitude at bit 22 it is a float32, 2¹²⁶ times too small."""
    return as_float((words << (28 - 4 * nibble)) >> 6 & SIGN_AND_CODE) * 2.0**126
