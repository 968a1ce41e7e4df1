"""The formats' arithmetic in plain torch; arithmetic_device.py is the same in Triton.

D is the outer (global) scale, by which decoding multiplies, and S its reciprocal, by which encoding does. MXFP4 has no
D of its own. Here it may be given one, a power of two that decoding takes out of the block scales so that an operand
fits e4m3.

Every step is one correctly rounded float32 operation, in a fixed order: bf16 inputs land on exact ties, so any other
order gives other codes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from moedist.quant.formats import E4M3_GAIN, Format
from moedist.quant.formats.floats import (
    E2M1_MAX,
    FLT_MAX,
    at_most,
    decode_e2m1,
    decode_e4m3,
    decode_e8m0,
    encode_e2m1,
    encode_e4m3,
)

E4M3_NAN, E8M0_NAN = 0x7F, 0xFF
# MXFP4's D is 2⁹ below its largest block scale, so that code × block scale ÷ D reaches 3072.
MX_HEADROOM = 9
# What is added to a block amax's bits before its exponent is taken: the fraction from which the scale rounds up.
SCALE_CARRIES = {"rceil": 0x3FFFFF, "even": 0x200000, "floor": 0}


def _exponent_bytes(amax: Tensor, scale_rounding: str) -> Tensor:
    if scale_rounding == "rceil":
        exponents = ((amax / torch.full_like(amax, E2M1_MAX)).view(torch.int32) + 0x7FFFFF) >> 23
    else:
        exponents = ((amax.view(torch.int32) + SCALE_CARRIES[scale_rounding]) >> 23) - 2
    return exponents.clamp(0, 254).masked_fill(~amax.isfinite(), E8M0_NAN).to(torch.uint8)


def range_scales(largest_bytes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the S and D that bring MXFP4 values into e4m3's range, given their largest scale byte."""
    exponents = largest_bytes.int().clamp(MX_HEADROOM + 1, 254) - MX_HEADROOM
    return decode_e8m0(254 - exponents), decode_e8m0(exponents).masked_fill(largest_bytes == E8M0_NAN, torch.nan)


def outer_scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Return S, which encodes, and D, which decodes. D is NaN where the amax is not finite, for loss scalers to see."""
    if (target := format.outer_max) is None:
        return range_scales(_exponent_bytes(amax, "rceil"))
    # A Python number on the left would become a multiplication by the reciprocal.
    encode = at_most(torch.full_like(amax, target) / amax, FLT_MAX)
    encode = encode.masked_fill(encode == 0, 1)
    return encode, torch.where(amax <= FLT_MAX, encode.reciprocal(), torch.nan)


def _inverse(scales: Tensor, outer_scale: Tensor) -> Tensor:
    return at_most((decode_e4m3(scales) * outer_scale).reciprocal(), FLT_MAX)


def _squared_error(blocks: Tensor, scales: Tensor, format: Format, outer: Sequence[Tensor], block_rows: int) -> Tensor:
    """Of each block [R, B, 16] with these scales. The order of the operations is TransformerEngine's."""
    assert format.outer_max is not None
    codes = encode_e2m1((blocks * _inverse(scales, outer[1])[..., None]).nan_to_num(FLT_MAX))
    values = decode_e2m1(codes) * decode_e4m3(scales)[..., None] * outer[2][..., None]
    total = sum((values / values.new_full((), format.outer_max) - blocks).square().unbind(-1), torch.zeros_like(scales))
    total = total.unflatten(0, (-1, block_rows))
    while total.shape[1] > 1:
        total = torch.add(*total.chunk(2, 1))
    return total[:, 0].repeat_interleave(block_rows, 0)


def _four_or_six(blocks: Tensor, amax: Tensor, format: Format, outer: Sequence[Tensor], block_rows: int) -> Tensor:
    """The scale bytes that map each block's amax to 4 or to 6, whichever has less error. A tie goes to 6."""
    exact = (amax / torch.full_like(amax, E2M1_MAX) * outer[0]).abs()
    four, six = encode_e4m3(exact * 1.5), encode_e4m3(exact)
    errors = [_squared_error(blocks, scales, format, outer, block_rows) for scales in (four, six)]
    return torch.where(errors[0] < errors[1], four, six)


def encode(
    x: Tensor, format: Format, outer: Sequence[Tensor], scale_rounding: str, block_rows: int, noise: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Quantize float32 x [R, K] to packed codes and plain scales.

    `outer` is (S, D), per row [R, 1] or per block, and for four-over-six also the amax that they come from.
    """
    if not format.block:
        return encode_e4m3(x * (outer[0] * (1 / E4M3_GAIN))), x.new_empty(len(x), 0, dtype=torch.uint8)
    blocks = x.unflatten(1, (-1, format.block))
    amax = blocks.abs().amax(-1)
    if block_rows > 1:
        amax = amax.unflatten(0, (-1, block_rows)).amax(1).repeat_interleave(block_rows, 0)
    if format.power_of_two_scales:
        scales = _exponent_bytes(amax, scale_rounding)
        inverse = decode_e8m0(254 - scales.clamp_max(253))
    else:
        if format.four_over_six:
            scales = _four_or_six(blocks, amax, format, outer, block_rows)
        else:
            scales = encode_e4m3((amax * (outer[0] * (1 / E2M1_MAX))).abs())
        inverse = _inverse(scales, outer[1])
        scales = scales.masked_fill(~amax.isfinite(), E4M3_NAN)
    codes = encode_e2m1((blocks * inverse[..., None]).flatten(1).nan_to_num(FLT_MAX), noise)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def decode(codes: Tensor, scales: Tensor, format: Format, outer_scale: Tensor | None, factor: Tensor | float) -> Tensor:
    """Return code × block scale × `factor` as float32 [..., K], without D. D and `factor` are per row or per block."""
    if not format.block:
        return decode_e4m3(codes) * (E4M3_GAIN * factor)
    if format.power_of_two_scales:
        block_scales = decode_e8m0(scales) if outer_scale is None else decode_e8m0(scales) / outer_scale
    else:
        block_scales = decode_e4m3(scales)
    values = decode_e2m1(torch.stack([codes & 15, codes >> 4], -1).flatten(-2))
    return (values.unflatten(-1, (-1, format.block)) * (block_scales * factor)[..., None]).flatten(-2)
