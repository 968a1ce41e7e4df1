"""`QTensor`, a tensor in four bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.quant import nvfp4
from moedist.quant.groups import Groups
from moedist.quant.layout import from_blocked


@dataclass(frozen=True, kw_only=True)
class QTensor:
    """A matrix [N, K] or a stack [..., N, K] whose values are code × block scale × outer scale.

    codes: uint8 [..., N, K/2], two e2m1 values a byte, the even element in the low nibble.
    scales: uint8, the e4m3 scale of each 16 values. [..., N, K/16] if "plain"; flat per matrix if "blocked".
    outer_scale: float32. With `outer` "tensor" [], with "row" [..., N], with "group" one per group or matrix.
    groups: the ragged groups of a matrix's rows, if it was quantized with offsets.

    The row [6, 3, -1.5, 0, ...] has the codes [0x57, 0x0B, ...], the scale 0x7E (448) and the outer scale 1/448.
    """

    codes: Tensor
    scales: Tensor
    outer_scale: Tensor
    format: str = "nvfp4"
    outer: str
    layout: str
    groups: Groups | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 2))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def plain_scales(self) -> Tensor:
        """The block scales as uint8 [..., N, K/16], whatever the layout."""
        if self.layout == "plain":
            return self.scales
        return from_blocked(self.scales, (*self.shape[:-1], self.shape[-1] // nvfp4.BLOCK), self.groups)

    def row_scales(self) -> Tensor:
        """The outer scale of each row, float32 [..., N]."""
        return per_row(self.outer_scale, self.outer, self.shape, self.groups)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 or wider. Rows past the last group are zero."""
        values = nvfp4.decode(self.codes.flatten(0, -2), nvfp4.decode_e4m3(self.plain_scales().flatten(0, -2)))
        values = values.to(torch.promote_types(dtype, torch.float32)).view(self.shape) * self.row_scales()[..., None]
        return (values if self.groups is None else self.groups.without_tail(values)).to(dtype)


def per_row(values: Tensor, outer: str, shape: torch.Size, groups: Groups | None) -> Tensor:
    """Values given per tensor, row or group, as one for each row of a tensor of `shape`."""
    if outer != "group":
        return values.expand(shape[:-1])
    return values[..., None].expand(shape[:-1]) if groups is None else groups.spread(values)
