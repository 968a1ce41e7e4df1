"""`Outer`: outer (global) scales that are known before a kernel quantizes."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moedist.quant.formats import Format, arithmetic
from moedist.quant.formats.floats import FLT_MAX
from moedist.runtime.kernels import with_kernel


@with_kernel(lambda amax, _: (torch.empty_like(amax), torch.empty_like(amax)))
def outer_scales(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    return arithmetic.outer_scales(amax, format)


@dataclass(frozen=True)
class Outer:
    """The outer scale that decodes and its reciprocal that encodes, per "tensor", "group" or "row".

    Both are contiguous float32. `Outer()` stands for no outer scale, as with MXFP4. Four-over-six also needs the `amax`
    that they come from.
    """

    per: str | None = None
    encode: Tensor | None = None
    decode: Tensor | None = None
    amax: Tensor | None = None

    @classmethod
    def of(cls, amax: Tensor, format: Format) -> Self:
        """Compute the scales from the amax of the whole tensor (a scalar), or of each group or matrix."""
        return cls(
            "group" if amax.ndim else "tensor", *outer_scales(amax, format), amax if format.four_over_six else None
        )

    @classmethod
    def given(cls, per: str, decode: Tensor, format: Format) -> Self:
        """Take a caller's decoding scale. One that is not positive and finite becomes NaN, since a GPU cannot raise."""
        decode = torch.where((decode > 0) & (decode <= FLT_MAX), decode, torch.nan).contiguous()
        amax = decode * format.outer_max if format.four_over_six and format.outer_max else None
        return cls(per, decode.reciprocal().clamp_max(FLT_MAX), decode, amax)
