"""NVFP4 arithmetic in plain torch; nvfp4_device.py is the same in Triton. docs/formats.md gives the formulas.

Every step is one correctly rounded float32 operation, in a fixed order: bf16 inputs land on exact ties, so any other
order gives other codes.
"""

import torch
from torch import Tensor

BLOCK = 16
E2M1_MAX = 6.0
E4M3_MAX = 448.0
FLT_MAX = torch.finfo(torch.float32).max
NOISE_BITS = 22


def _at_most(x: Tensor, limit: float) -> Tensor:
    """min(x, limit), where NaN gives the limit, as on the GPU."""
    return x.clamp_max(limit).nan_to_num_(limit)


def outer_scales(amax: Tensor) -> tuple[Tensor, Tensor]:
    """S, which encodes, and D, which decodes. D is NaN where the amax is not finite, so that loss scalers see it."""
    # A Python number on the left would become a multiplication by the reciprocal.
    encode = _at_most(torch.full_like(amax, E2M1_MAX * E4M3_MAX) / amax, FLT_MAX)
    encode = encode.masked_fill(encode == 0, 1)
    return encode, torch.where(amax <= FLT_MAX, encode.reciprocal(), torch.nan)


def encode_e4m3(x: Tensor) -> Tensor:
    return _at_most(x, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_e4m3(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e4m3fn).float()


def encode_e2m1(x: Tensor, noise: Tensor | None = None) -> Tensor:
    """One uint8 code per value: nearest with ties to even, or stochastic with NOISE_BITS of `noise` per value.

    Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the code of a magnitude a is min(2a, a + 2, a/2 + 4, 7),
    rounded. From 1 on, a's bits less those of 0.5 are that same number, with 22 bits after the point.
    """
    a = _at_most(x.abs(), E2M1_MAX)
    if noise is None:
        base = 2.0**23  # adding it rounds to an integer, which is left in the low bits
        steps = torch.minimum(torch.minimum(a * 2 + base, a + (base + 2)), a * 0.5 + (base + 4)).view(torch.int32)
    else:
        exact = torch.where(a < 1, (a + 1).view(torch.int32) - (127 << 23), a.view(torch.int32) - (126 << 23))
        steps = (exact + noise) >> NOISE_BITS
    return (steps & 7).to(torch.uint8) | x.signbit().to(torch.uint8) << 3


def decode_e2m1(codes: Tensor) -> Tensor:
    """The float32 value of each code: its bits are those of a float16 that is 2¹⁴ times too small."""
    codes = codes.short()
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float() * 2.0**14


def encode(x: Tensor, amax: Tensor, block_rows: int = 1, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """float32 x [R, K], with each row's outer amax [R], to packed codes [R, K/2] and plain scales [R, K/16]."""
    outer_encode, outer_decode = outer_scales(amax[:, None])
    blocks = x.unflatten(1, (-1, BLOCK))
    block_amax = blocks.abs().amax(-1)
    if block_rows > 1:
        block_amax = block_amax.unflatten(0, (-1, block_rows)).amax(1).repeat_interleave(block_rows, 0)
    scales = encode_e4m3(block_amax * (outer_encode * (1 / E2M1_MAX)))
    inverse = _at_most((decode_e4m3(scales) * outer_decode).reciprocal(), FLT_MAX)
    codes = encode_e2m1((blocks * inverse[..., None]).flatten(1), noise)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """code × `scales` [R, K/16], which are float32, as float32 [R, K]."""
    values = decode_e2m1(torch.stack([codes & 15, codes >> 4], -1).flatten(1))
    return (values.unflatten(1, (-1, BLOCK)) * scales[..., None]).flatten(1)
