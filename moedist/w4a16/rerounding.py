"""Rounding a frozen matrix to 4 bits again, after something has been added to its values.

Scales that are found anew move every value of their block, which adds noise however little was added. The old ones clip
what has grown. So each block takes whichever has less squared error, and keeps its bytes unless others are better.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moedist.quant.formats import BLOCK, NVFP4, Format, arithmetic
from moedist.quant.formats.floats import E2M1_MAX, decode_e2m1, decode_e4m3, encode_e2m1, encode_e4m3
from moedist.w4a16.coded import Coded
from moedist.w4a16.packing import SPAN, TOP

E4M3_EXPONENTS = TOP - SPAN, TOP  # the exponents of e4m3's smallest and largest power of two
# A block tries two new scales. This is their ratio, by whether scales are powers of two. NVFP4's second scale maps the
# block's largest magnitude to 4, and MXFP4's clips it.
OTHER_SCALE = {False: 1.5, True: 0.5}
TINY = torch.finfo(torch.float32).tiny


class _Blocks(NamedTuple):
    """The bytes [N, B, ·] of each block, and its squared error [N, B, 1]."""

    codes: Tensor
    scales: Tensor
    error: Tensor

    def or_better(self, other: "_Blocks") -> "_Blocks":
        better = other.error < self.error
        return _Blocks(*(torch.where(better, new, old) for old, new in zip(self, other, strict=True)))

    def coded(self, decode: Tensor) -> Coded:
        return Coded.nvfp4(self.codes.flatten(1), self.scales.flatten(1), decode)


def rerounded(old: Coded, target: Tensor, format: Format) -> Coded:
    """An NVFP4 matrix near the float32 `target`, and never farther from it than `old` is.

    With MXFP4 for `format`, it has only scales that `Coded.as_mxfp4` can take, as `old` must.
    """
    blocks = target.unflatten(1, (-1, format.block))
    amax, outer = blocks.abs().amax(-1, keepdim=True), old.row_scales()[..., None]
    codes, scales = (part.view(*blocks.shape[:2], -1) for part in (old.codes, old.scales))
    best = _Blocks(codes, scales, _error(old.values().view_as(blocks), blocks))
    best = best.or_better(_rounded(blocks, scales[..., :1], outer))
    for factor in (1.0, OTHER_SCALE[format.power_of_two_scales]):
        best = best.or_better(_rounded(blocks, _scales(amax * factor, outer, format), outer))
    # A large update may outgrow the outer scale itself.
    decode = _outer_scale(amax.amax()[None], format)
    fresh = _rounded(blocks, _scales(amax, decode, format), decode)
    return fresh.coded(decode) if fresh.error.sum() < best.error.sum() else best.coded(old.decode)


def _outer_scale(amax: Tensor, format: Format) -> Tensor:
    if format.power_of_two_scales:
        return ((amax / E2M1_MAX).log2().ceil() - E4M3_EXPONENTS[1]).exp2().clamp_min(TINY)
    return arithmetic.outer_scales(amax, NVFP4)[1]


def _scales(amax: Tensor, outer: Tensor, format: Format) -> Tensor:
    """The e4m3 bytes that map `amax` to the largest code, or below it if they must be powers of two."""
    exact = amax / E2M1_MAX / outer.clamp_min(TINY)
    return encode_e4m3(exact.log2().ceil().clamp(*E4M3_EXPONENTS).exp2() if format.power_of_two_scales else exact)


def _rounded(blocks: Tensor, scales: Tensor, outer: Tensor) -> _Blocks:
    inner = decode_e4m3(scales)
    codes = encode_e2m1((blocks / (inner * outer)).nan_to_num(0.0))
    error = _error(decode_e2m1(codes) * inner * outer, blocks)
    return _Blocks(codes[..., 0::2] | codes[..., 1::2] << 4, scales.expand(-1, -1, blocks.shape[2] // BLOCK), error)


def _error(values: Tensor, blocks: Tensor) -> Tensor:
    return (values - blocks).square().sum(-1, keepdim=True)
