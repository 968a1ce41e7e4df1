"""`QTensor`: a quantized tensor, as its codes and scales."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from moedist.quant.formats import Format, arithmetic, format_named
from moedist.quant.formats.layout import columns_to_plain, to_plain
from moedist.quant.groups import TILE_ROWS, ColumnGroups, Groups, starts_of


@dataclass(frozen=True, kw_only=True)
class QTensor:
    """A matrix [N, K] or a stack [..., N, K] whose values are code × block scale × outer scale.

    codes: uint8 [..., N, K/2], two e2m1 values a byte, the even element in the low nibble. The layer's own
        "e4m3" tensors have a byte for each value, and no block scales.
    scales: uint8, each block's e4m3 or e8m0 scale. [..., N, K/block] if "plain", and otherwise flat per matrix.
    outer_scale: the global scale, in float32. With `outer` "tensor" it is [], with "row" [..., N], and with "group"
        there is one per group or matrix. MXFP4 has none, except inside the layer (see formats/arithmetic.py).
    groups: the ragged groups of a matrix's rows, if it was quantized with offsets.
    column_groups: those of its columns, if it was transposed too.
    rotated: whether each run of 16 values went through the Hadamard transform.

    The row [6, 3, -1.5, 0, ...] has the codes [0x57, 0x0B, ...], the scale 0x7E (448) and the outer scale 1/448.
    """

    codes: Tensor
    scales: Tensor
    outer_scale: Tensor | None
    format: str = "nvfp4"
    outer: str | None
    layout: str
    groups: Groups | None = None
    column_groups: ColumnGroups | None = None
    rotated: bool = False

    @property
    def number_format(self) -> Format:
        return format_named(self.format)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.number_format.code_bits))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def offsets(self) -> Tensor | None:
        """The int32 group ends [G], in rows or, if transposed, in padded columns. None without groups."""
        groups = self.groups or self.column_groups
        return None if groups is None else groups.ends

    def nvfuser_offsets(self) -> tuple[Tensor, Tensor]:
        """nvFuser's `input_offsets` and `output_offsets`, int32 [G]: each group's first row of codes, and of scales."""
        if self.groups is None or self.layout != "blocked":
            raise ValueError("nvFuser's offsets are for groups of rows; quantize with offsets= and layout='blocked'")
        return starts_of(self.groups.ends), starts_of(self.groups.tile_ends) * TILE_ROWS

    def plain_scales(self) -> Tensor:
        """The block scales as uint8 [..., N, K/block], whatever the layout."""
        format = self.number_format
        shape = (*self.shape[:-1], format.scale_columns(self.shape[-1]))
        if self.column_groups is None or self.layout == "plain":
            return to_plain(self.scales, shape, self.groups, self.layout)
        return columns_to_plain(self.scales, shape, self.column_groups.ends // format.block, self.layout)

    def row_scales(self) -> Tensor | None:
        """The outer scale of each row, float32 [..., N]."""
        return None if self.outer_scale is None else per_row(self.outer_scale, self.outer, self.shape, self.groups)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the values, computed in float32 or wider and zero past the last group. A rotation is not undone."""
        values = arithmetic.decode(self.codes, self.plain_scales(), self.number_format, None, 1.0)
        values = values.to(torch.promote_types(dtype, torch.float32))
        if self.outer_scale is not None and self.number_format.has_outer_scale:
            if self.column_groups is None:
                values = values * per_row(self.outer_scale, self.outer, self.shape, self.groups)[..., None]
            else:
                values = values * per_column(self.outer_scale, self.column_groups.ends, self.shape[-1], 0)
        return (values if self.groups is None else self.groups.without_tail(values)).to(dtype)


# A matrix of tokens in the form in which it is sent and saved: a tensor, or a `QTensor` with an outer scale per row.
Rows = TypeVar("Rows", bound=Tensor | QTensor)


def fields_of(rows: Tensor | QTensor) -> list[Tensor]:
    """The tensors that have one row per token: the values, or the codes, the plain scales and any outer scales."""
    if isinstance(rows, Tensor):
        return [rows]
    assert rows.outer in ("row", None)
    return [rows.codes, rows.plain_scales(), *([] if rows.outer_scale is None else [rows.outer_scale])]


def per_row(values: Tensor, outer: str | None, shape: torch.Size, groups: Groups | None) -> Tensor:
    """Expand values given per tensor, row or group to one for each row of a tensor of `shape`."""
    if outer != "group":
        return values if outer == "row" else values.expand(shape[:-1])
    return values[..., None].expand(shape[:-1]) if groups is None else groups.spread(values)


def per_column(values: Tensor, ends: Tensor, columns: int, past_the_end: float) -> Tensor:
    """Expand values given per tensor or group to one for each of `columns` columns."""
    group = torch.searchsorted(ends, torch.arange(columns, dtype=ends.dtype, device=ends.device), right=True)
    return torch.cat([values.expand(len(ends)), values.new_full((1,), past_the_end)])[group]
