"""NVFP4 arithmetic in Triton, step for step as in nvfp4.py. Launch its users with `enable_fp_fusion=False`.

Scales are converted by integer arithmetic, so this also runs on cards that have no e4m3 type.
"""

import triton
import triton.language as tl

from moedist.quant import nvfp4

BLOCK = tl.constexpr(nvfp4.BLOCK)
E2M1_MAX = tl.constexpr(nvfp4.E2M1_MAX)
E4M3_MAX = tl.constexpr(nvfp4.E4M3_MAX)
FLT_MAX = tl.constexpr(nvfp4.FLT_MAX)
WHOLE_STEPS = tl.constexpr(nvfp4.WHOLE_STEPS)
FINE_STEPS = tl.constexpr(nvfp4.FINE_STEPS)


@triton.jit
def as_int(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def amax(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """max|x|, compared as integers because `tl.max` drops NaN."""
    return as_float(tl.max(as_int(x) & 0x7FFFFFFF, AXIS))


@triton.jit
def outer_scales(outer_amax: tl.tensor) -> tl.tuple:
    encode = tl.minimum(tl.div_rn(E2M1_MAX * E4M3_MAX, outer_amax), FLT_MAX)
    encode = tl.where(encode == 0, 1.0, encode)
    return encode, tl.where(outer_amax <= FLT_MAX, tl.div_rn(1.0, encode), float("nan"))


@triton.jit
def round_e4m3(x: tl.tensor) -> tl.tensor:
    """Round x ≥ 0 to an e4m3 value, by adding the power of two whose last bit is the step of x's binade."""
    x = tl.minimum(x, E4M3_MAX)
    big = as_float(tl.maximum(as_int(x) & 0x7F800000, (127 - 6) << 23) + (20 << 23))
    return (x + big) - big


@triton.jit
def encode_e4m3(rounded: tl.tensor) -> tl.tensor:
    """The exponent biases differ by 120, and after that shift the subnormals of the two formats line up."""
    return (as_int(rounded * 2.0**-120) >> 20).to(tl.uint8)


@triton.jit
def decode_e4m3(scales: tl.tensor) -> tl.tensor:
    return as_float(scales.to(tl.int32) << 20) * 2.0**120


@triton.jit
def encode_e2m1(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """One int32 code per value; `noise` may be None."""
    BASE: tl.constexpr = WHOLE_STEPS if noise is None else FINE_STEPS
    a = tl.minimum(tl.abs(x), E2M1_MAX)
    steps = as_int(tl.minimum(tl.minimum(tl.fma(a, 2.0, BASE), a + (BASE + 2)), tl.fma(a, 0.5, BASE + 4)))
    if noise is not None:
        steps = steps + noise >> 16
    return steps & 7 | as_int(x) >> 28 & 8


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """One product copies a code to bits 22 and 28, of which the mask keeps the magnitude and the sign."""
    return as_float(codes * (1 << 22 | 1 << 28) & -0x7E400000) * 2.0**126


@triton.jit
def pack_codes(codes: tl.tensor) -> tl.tensor:
    """Codes [R, C] to int32 words [R, C/8], the first code lowest."""
    return tl.sum(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 8, 8)) << 4 * tl.arange(0, 8)[None, None, :], 2)


@triton.jit
def unpack_codes(words: tl.tensor) -> tl.tensor:
    codes = words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :] & 15
    return tl.reshape(codes, (words.shape[0], words.shape[1] * 8))


@triton.jit
def times_blocks(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """x [R, C] times one factor per block [R, C/16]."""
    return tl.reshape(tl.reshape(x, (x.shape[0], x.shape[1] // BLOCK, BLOCK)) * factors[:, :, None], x.shape)


@triton.jit
def encode(x: tl.tensor, outer: tl.tuple, noise: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    """float32 x [R, C] and its `outer_scales` to codes [R, C] and float32 block scales [R, C/16]."""
    R: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1] // BLOCK
    block_amax = amax(tl.reshape(x, (R, BLOCKS, BLOCK)), 2)
    if BLOCK_ROWS > 1:
        tl.static_assert(R == BLOCK_ROWS)
        block_amax = tl.broadcast_to(amax(block_amax, 0)[None, :], (R, BLOCKS))
    scales = round_e4m3(block_amax * (outer[0] * (1 / E2M1_MAX)))
    inverse = tl.minimum(tl.div_rn(1.0, scales * outer[1]), FLT_MAX)
    return encode_e2m1(times_blocks(x, inverse), noise), scales
