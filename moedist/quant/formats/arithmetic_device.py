"""The functions of arithmetic.py in Triton, with the same results. Launch its users with `enable_fp_fusion=False`.

Values are [T, 16] and everything else is [T]: 16 values to a thread, so that an NVFP4 block needs no other thread. An
MXFP4 block is two neighbouring threads'. Codes are packed into int32 words, the first code lowest.

FORMAT is a format's name. Kernels ask the functions below for its properties, so an unknown name does not compile.
"""

import triton
import triton.language as tl

from moedist.quant import formats
from moedist.quant.formats import arithmetic
from moedist.quant.formats.floats_device import (
    E2M1_MAX,
    FLT_MAX,
    SIGN,
    as_float,
    as_int,
    decode_e2m1,
    decode_e4m3,
    decode_e8m0,
    encode_e4m3,
    round_e2m1,
    round_e4m3,
)
from moedist.quant.formats.four_over_six_device import four_or_six

BLOCK, GAIN = tl.constexpr(formats.BLOCK), tl.constexpr(formats.E4M3_GAIN)
E4M3_NAN, E8M0_NAN = tl.constexpr(arithmetic.E4M3_NAN), tl.constexpr(arithmetic.E8M0_NAN)
HEADROOM, RCEIL = tl.constexpr(arithmetic.MX_HEADROOM), tl.constexpr(arithmetic.SCALE_CARRIES["rceil"])


format_named = triton.constexpr_function(formats.format_named)


@triton.constexpr_function
def has_block_scales(format: str) -> bool:
    return format_named(format).block > 0


@triton.constexpr_function
def power_of_two_scales(format: str) -> bool:
    return format_named(format).power_of_two_scales


@triton.constexpr_function
def four_over_six(format: str) -> bool:
    return format_named(format).four_over_six


@triton.constexpr_function
def outer_max(format: str) -> float | None:
    return format_named(format).outer_max


@triton.constexpr_function
def threads_per_scale(format: str) -> int:
    return max(1, format_named(format).block // 16)


@triton.jit
def _exponent_bytes(amax: tl.tensor, CARRY: tl.constexpr) -> tl.tensor:
    """Compute e8m0 bytes. "rceil" needs no division: amax / 6 passes a power of two where amax's fraction passes ½."""
    bits = as_int(amax)
    least = (bits > 3).to(tl.int32) if CARRY == RCEIL else 0  # a quotient that is subnormal but not zero rounds up to 1
    return tl.where(amax <= FLT_MAX, tl.maximum(((bits + CARRY) >> 23) - 2, least), E8M0_NAN)


@triton.jit
def outer_scales(outer_amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """S, D and the amax itself, as `encode` takes them."""
    if power_of_two_scales(FORMAT):
        exponent = tl.minimum(tl.maximum(_exponent_bytes(outer_amax, RCEIL), HEADROOM + 1), 254) - HEADROOM
        encode, decode = as_float(254 - exponent << 23), as_float(exponent << 23)
    else:
        encode = tl.minimum(tl.div_rn(outer_max(FORMAT), outer_amax), FLT_MAX)
        encode = tl.where(encode == 0, 1.0, encode)
        decode = tl.div_rn(1.0, encode)
    return encode, tl.where(outer_amax <= FLT_MAX, decode, float("nan")), outer_amax


@triton.jit
def _pack(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    PER_WORD: tl.constexpr = 32 // BITS
    shifted = codes << BITS * (tl.arange(0, BLOCK)[None, :] % PER_WORD)
    return tl.sum(tl.reshape(shifted, (codes.shape[0], BLOCK // PER_WORD, PER_WORD)), 2)


@triton.jit
def encode(
    x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple, noise: tl.tensor, FORMAT: tl.constexpr, CARRY: tl.constexpr,
    SQUARE: tl.constexpr = False,
) -> tl.tuple:  # fmt: skip
    """Quantize x. Returns the packed words [T, 2 or 4], the scale bytes, the codes' values and the scales' values.

    Four-over-six moves a power of two from the scales' values to the codes', so use only their product.
    """
    if not has_block_scales(FORMAT):
        x *= (tl.zeros_like(block_amax) + outer[0] * (1 / GAIN))[:, None]
        sign, magnitude = as_int(x) & SIGN, round_e4m3(tl.abs(x))
        words, values = _pack(encode_e4m3(magnitude) | sign >> 24 & 0x80, 8), as_float(as_int(magnitude) | sign)
        scale_bytes, scales = tl.zeros(block_amax.shape, tl.int32), tl.full(block_amax.shape, GAIN, tl.float32)
    elif four_over_six(FORMAT):
        tl.static_assert(noise is None, "four-over-six rounds to nearest")
        words, scale_bytes, values, scales = four_or_six(x, block_amax, outer, SQUARE)
    else:
        if power_of_two_scales(FORMAT):
            scale_bytes = _exponent_bytes(block_amax, CARRY)
            scales, inverse = decode_e8m0(scale_bytes) * outer[0], as_float(254 - tl.minimum(scale_bytes, 253) << 23)
        else:
            scales = round_e4m3(block_amax * (outer[0] * (1 / E2M1_MAX)))
            scale_bytes = tl.where(block_amax <= FLT_MAX, encode_e4m3(scales), E4M3_NAN)
            inverse = tl.minimum(tl.div_rn(1.0, scales * outer[1]), FLT_MAX)
        codes, values = round_e2m1(x * inverse[:, None], noise)
        words = _pack(codes, 4)
    return words, scale_bytes, values, scales


@triton.jit
def words_of(codes: tl.tensor) -> tl.tuple:
    """Split int64 codes into their low and high int32 words."""
    return codes.to(tl.int32), (codes >> 32).to(tl.int32)


@triton.jit
def decode_codes(words: tl.tuple, element: tl.tensor) -> tl.tensor:
    """Decode a thread's 2 or 4 words to 16 values along a new last axis, which `element` indexes."""
    first, second = tl.expand_dims(words[0], -1), tl.expand_dims(words[1], -1)
    if len(words) == 2:
        values = decode_e2m1(tl.where(element < 8, first, second), element % 8)
    else:
        upper = tl.where(element < 12, tl.expand_dims(words[2], -1), tl.expand_dims(words[3], -1))
        values = decode_e4m3(tl.where(element < 8, tl.where(element < 4, first, second), upper), element % 4)
    return values


@triton.jit
def decode_scales(scale_bytes: tl.tensor, outer_scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Decode int32 scale bytes to block scales. Only MXFP4 reads `outer_scale`, which may be None."""
    if not has_block_scales(FORMAT):
        scales = tl.full(scale_bytes.shape, GAIN, tl.float32)
    elif power_of_two_scales(FORMAT):
        scales = tl.where(scale_bytes == E8M0_NAN, float("nan"), decode_e8m0(scale_bytes))
        if outer_scale is not None:
            scales *= as_float((254 << 23) - as_int(outer_scale))  # the reciprocal of a power of two
    else:
        scales = tl.where(scale_bytes == E4M3_NAN, float("nan"), decode_e4m3(scale_bytes, 0))
    return scales
