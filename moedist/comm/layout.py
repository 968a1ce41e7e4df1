"""How a token lies in a row of bytes on the wire."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moedist.quant.formats import Format
from moedist.quant.qtensor import QTensor
from moedist.runtime.sizes import round_up


class Starts(NamedTuple):
    """The byte at which each field after the values starts in a row, and the row's length."""

    scales: int
    scales_end: int
    outer_scale: int
    bitmap: int
    weights: int
    length: int


@dataclass(frozen=True)
class Layout:
    """A row is: values or codes | block scales | outer scale | bitmap | float32 weights. Some may be empty.

    Each field is aligned to its element, and the row to 16 bytes, for wide loads. Gaps are zero.

    form: the format to which the row's `width` values are quantized, or their dtype if they are not.
    top_k: the number of weights. They are the routing's on the way out, and their gradients on the way back.
    """

    form: Format | torch.dtype
    width: int
    bitmap_bytes: int = 0
    top_k: int = 0

    @property
    def starts(self) -> Starts:
        if isinstance(self.form, Format):
            scales = self.width * self.form.code_bits // 8
            scales_end = scales + self.form.scale_columns(self.width)
            outer_scale = round_up(scales_end, 4)
            bitmap = outer_scale + 4
        else:
            scales = scales_end = outer_scale = bitmap = self.width * self.form.itemsize
        weights = round_up(bitmap + self.bitmap_bytes, 4)
        return Starts(scales, scales_end, outer_scale, bitmap, weights, round_up(weights + 4 * self.top_k, 16))


@dataclass(frozen=True)
class Packed:
    """Rows on the wire, as uint8 [R, length]. The properties are strided views, which must not leave a stage."""

    data: Tensor
    layout: Layout

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def rows(self) -> Any:
        """The tokens, as `Rows`."""
        form, starts = self.layout.form, self.layout.starts
        if not isinstance(form, Format):
            return self.data.view(form).narrow(1, 0, self.layout.width)
        return QTensor(
            codes=self.data.narrow(1, 0, starts.scales),
            scales=self.data.narrow(1, starts.scales, starts.scales_end - starts.scales),
            outer_scale=self.data.view(torch.float32).select(1, starts.outer_scale // 4),
            format=form.stored.name,
            outer="row",
            layout="plain",
        )

    @property
    def bitmap(self) -> Tensor:
        return self.data.narrow(1, self.layout.starts.bitmap, self.layout.bitmap_bytes)

    @property
    def weights(self) -> Tensor:
        return self.data.view(torch.float32).narrow(1, self.layout.starts.weights // 4, self.layout.top_k)
