"""Kernel of outer.py."""

import torch
import triton.language as tl
from torch import Tensor

from moedist.quant.formats import Format, arithmetic_device
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

SIZE = tl.constexpr(128)


@kernel("count")
def outer_scales_kernel(
    amax: tl.tensor, encode: tl.tensor, decode: tl.tensor, count: tl.tensor, FORMAT: tl.constexpr
) -> None:
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    outer = arithmetic_device.outer_scales(tl.load(amax + at, at < count, other=1), FORMAT)
    tl.store(encode + at, outer[0], at < count)
    tl.store(decode + at, outer[1], at < count)


def outer_scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(amax), torch.empty_like(amax)
    outer_scales_kernel[(cdiv(amax.numel(), SIZE.value),)](amax, *out, amax.numel(), format.name)
    return out
