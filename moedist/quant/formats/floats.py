"""The narrow floats e2m1, e4m3 and e8m0 in plain torch; floats_device.py has them in Triton."""

import torch
from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
FLT_MAX = torch.finfo(torch.float32).max
NOISE_BITS = 22


def at_most(x: Tensor, limit: float) -> Tensor:
    """min(x, limit), where NaN gives the limit, as on the GPU."""
    return x.clamp_max(limit).nan_to_num_(limit)


def encode_e4m3(x: Tensor) -> Tensor:
    return at_most(x.abs(), E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8) | x.signbit().to(torch.uint8) << 7


def decode_e4m3(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e4m3fn).float()


def decode_e8m0(scales: Tensor) -> Tensor:
    """Decode each byte to 2^(byte − 127), or to NaN for 255."""
    return (scales.int() << 23).clamp_min(1 << 22).view(torch.float32).masked_fill(scales == 255, torch.nan)


def encode_e2m1(x: Tensor, noise: Tensor | None = None) -> Tensor:
    """Round each value to a uint8 code: to nearest even, or stochastically with NOISE_BITS of `noise` per value.

    Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the code of a magnitude a is min(2a, a + 2, a/2 + 4, 7),
    rounded. From 1 on, a's bits less those of 0.5 are that same number, with 22 bits after the point.
    """
    a = at_most(x.abs(), E2M1_MAX)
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
