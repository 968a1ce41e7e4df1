"""NVFP4 arithmetic in Triton, with the results of nvfp4.py. Launch its users with `enable_fp_fusion=False`.

Values are [T, 16] and everything else is [T]: one block to a thread, so that no step needs another thread. These
kernels are bound by instruction issue as much as by memory, which is what the bit tricks are for. Scales are converted
without the e4m3 type, which older cards lack.
"""

import triton
import triton.language as tl

from moedist.quant import nvfp4

BLOCK = tl.constexpr(nvfp4.BLOCK)
E2M1_MAX = tl.constexpr(nvfp4.E2M1_MAX)
E4M3_MAX = tl.constexpr(nvfp4.E4M3_MAX)
FLT_MAX = tl.constexpr(nvfp4.FLT_MAX)
SIGN = tl.constexpr(-(1 << 31))
SIGN_AND_CODE = tl.constexpr(-(1 << 31) | 7 << 22)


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
def outer_scales(outer_amax: tl.tensor) -> tl.tuple:
    encode = tl.minimum(tl.div_rn(E2M1_MAX * E4M3_MAX, outer_amax), FLT_MAX)
    encode = tl.where(encode == 0, 1.0, encode)
    return encode, tl.where(outer_amax <= FLT_MAX, tl.div_rn(1.0, encode), float("nan"))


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
def scale_blocks(x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple) -> tl.tuple:
    """x on the scale of e2m1 but not yet rounded, and the block scales as float32, given `outer_scales`."""
    scales = _round(tl.minimum(block_amax * (outer[0] * (1 / E2M1_MAX)), E4M3_MAX), 3, 2.0**-6)
    return x * tl.minimum(tl.div_rn(1.0, scales * outer[1]), FLT_MAX)[:, None], scales


@triton.jit
def encode_e4m3(rounded: tl.tensor) -> tl.tensor:
    """The exponent biases differ by 120, and after that shift the subnormals of the two formats line up."""
    return (as_int(rounded * 2.0**-120) >> 20).to(tl.uint8)


@triton.jit
def decode_e4m3(scales: tl.tensor) -> tl.tensor:
    return as_float(scales.to(tl.int32) << 20) * 2.0**120


@triton.jit
def round_e2m1(x: tl.tensor, noise: tl.tensor) -> tl.tuple:
    """Each value's int32 code, and what that code stands for; `noise` may be None.

    In a float32 that is 2¹²⁶ times too small, bits 22 to 24 are the code, and those below are the way to the next one.
    """
    a, sign = tl.minimum(tl.abs(x), E2M1_MAX), as_int(x) & SIGN
    if noise is None:
        values = as_float(as_int(_round(a, 1, 1.0)) | sign)
        small = as_int(values * 2.0**-126)
    else:
        small = (as_int(a * 2.0**-126) + noise) & SIGN_AND_CODE | sign
        values = as_float(small) * 2.0**126
    return (small.to(tl.uint32) * 65 >> 28).to(tl.int32), values  # × 65 puts a copy of the code beside the sign


@triton.jit
def decode_e2m1(words: tl.tensor, nibble: tl.tensor) -> tl.tensor:
    """The value of one code of each int32: with its magnitude at bit 22 it is a float32, 2¹²⁶ times too small."""
    return as_float((words << (28 - 4 * nibble)) >> 6 & SIGN_AND_CODE) * 2.0**126


@triton.jit
def pack_codes(codes: tl.tensor) -> tl.tensor:
    """Codes [T, 16] to int32 words [T, 2], the first code lowest."""
    return tl.sum(tl.reshape(codes << 4 * (tl.arange(0, BLOCK)[None, :] % 8), (codes.shape[0], 2, 8)), 2)


@triton.jit
def decode_words(words: tl.tensor) -> tl.tensor:
    """int32 words [T, 2] to the values of their codes [T, 16]."""
    first, second = tl.split(words)
    element = tl.arange(0, BLOCK)[None, :]
    return decode_e2m1(tl.where(element < 8, first[:, None], second[:, None]), element % 8)
