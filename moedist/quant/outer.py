"""`Outer`: outer scales that are known before a kernel quantizes."""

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
    """S and D, contiguous float32, for each "tensor", "group" or "row". `Outer()` is none at all, as MXFP4 may have."""

    per: str | None = None
    encode: Tensor | None = None
    decode: Tensor | None = None

    @classmethod
    def of(cls, amax: Tensor, format: Format) -> Self:
        """From the amax of the tensor [], or of each group or matrix."""
        return cls("group" if amax.ndim else "tensor", *outer_scales(amax, format))

    @classmethod
    def given(cls, per: str, decode: Tensor) -> Self:
        """From a caller's D. One that is not positive and finite becomes NaN, since a GPU cannot raise."""
        decode = torch.where((decode > 0) & (decode <= FLT_MAX), decode, torch.nan).contiguous()
        return cls(per, decode.reciprocal().clamp_max(FLT_MAX), decode)
