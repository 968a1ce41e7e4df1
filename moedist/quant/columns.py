"""Quantization down the columns, for a GEMM that sums over rows: the result is the transpose, in blocks along its rows.

x is a contiguous matrix [M, C] with `groups`, or a stack [..., M, C] without. Each row is first multiplied by its entry
of `factors`, if given. With `hadamard`, each run of 16 rows is then rotated and rounded to x's dtype. Groups are padded
with zeros before that, so no run crosses a group's end.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moedist.quant.formats import BLOCK, Format, arithmetic
from moedist.quant.formats.layout import LAYOUTS, lay_out, lay_out_columns
from moedist.quant.formats.rounding import noise_like
from moedist.quant.groups import (
    COLUMN_UNIT,
    TILE_ROWS,
    ColumnGroups,
    Groups,
    max_padded,
    padded_ends,
    slices_of,
    starts_of,
)
from moedist.quant.outer import Outer
from moedist.quant.outputs import Operand, Outputs, Quantized, gain
from moedist.quant.qtensor import QTensor, per_column, per_row
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import round_up

HADAMARD_SIGNS = "+++-+------+-+--"  # the same signs as TransformerEngine's


@dataclass(frozen=True)
class Columns:
    """A matrix or stack to quantize down its columns, with the row factors and the rotation to apply first."""

    x: Tensor
    groups: Groups | None = None
    factors: Tensor | None = None
    hadamard: bool = False

    @property
    def device(self) -> torch.device:
        return self.x.device


def scale_unit(format: Format, layout: str) -> int:
    """The multiple of values to which a group is padded, so that its scales fill whole atoms of the layout."""
    return max(COLUMN_UNIT, format.block * LAYOUTS[layout].columns)


def _room(groups: Groups, unit: int = COLUMN_UNIT) -> int:
    """The number of columns that holds any split of the rows, in whole tiles so that all rows of codes align alike."""
    return round_up(max_padded(groups.rows, len(groups), unit), TILE_ROWS)


def empty_transpose(values: Columns, outputs: Outputs, outer: Outer) -> QTensor:
    (*stack, rows, columns), groups, layout = values.x.shape, values.groups, outputs.layout or "plain"
    if groups is None:
        q = Quantized.empty((*stack, columns, rows), values.x, outputs, None, outer.per, outer.decode).packed
        return replace(q, rotated=values.hadamard)
    unit = scale_unit(outputs.format, layout)
    codes = values.x.new_empty(columns, _room(groups) // 2, dtype=torch.uint8)
    shape = round_up(columns, LAYOUTS[layout].rows), _room(groups, unit) // outputs.format.block
    return QTensor(
        codes=codes,
        scales=codes.new_empty(shape if layout == "plain" else (math.prod(shape),)),
        outer_scale=outer.decode,
        format=outputs.format.name,
        outer=outer.per,
        layout=layout,
        column_groups=ColumnGroups(groups, padded_ends(groups.ends, COLUMN_UNIT), padded_ends(groups.ends, unit)),
        rotated=values.hadamard,
    )


def _rotate(runs: Tensor) -> Tensor:
    """Hadamard-transform `runs` [..., 16] in four rounds of sums and differences. Adding zero turns −0 into 0."""
    signs = torch.tensor([0.25 if sign == "+" else -0.25 for sign in HADAMARD_SIGNS], device=runs.device)
    runs = runs * signs + 0.0
    for _ in range(4):
        first, second = runs.chunk(2, -1)
        runs = torch.stack([first + second, first - second], -1).flatten(-2)
    return runs


def _transposed(values: Columns) -> Tensor:
    """Apply the factors, the padding and the rotation, and return the transpose as float32 [..., C, padded M]."""
    x, groups = values.x.float(), values.groups
    x = x if values.factors is None else x * values.factors.view(*x.shape[:-1], 1)
    if groups is not None:
        ends = padded_ends(groups.ends, COLUMN_UNIT)
        positions = ColumnGroups(groups, ends, ends).positions()
        padded = x.new_zeros(_room(groups), x.shape[1])
        x = padded.index_copy(0, positions, x[: len(positions)])
    if not values.hadamard:
        return x.mT.contiguous()
    return _rotate(x.mT.unflatten(-1, (-1, BLOCK))).flatten(-2).to(values.x.dtype).float()


def _empty_amax(values: Columns) -> Tensor:
    shape = values.x.shape[:-2] if values.groups is None else (len(values.groups),)
    return values.x.new_empty(shape, dtype=torch.float32)


@with_kernel(_empty_amax)
def columns_amax(values: Columns) -> Tensor:
    """Return the float32 amax of each group or matrix, taken after the row factors and the rotation."""
    magnitudes = torch.nn.functional.pad(_transposed(values).abs(), (0, 1, 0, 1))
    if values.groups is None:
        return magnitudes.amax((-2, -1))
    runs = slices_of(padded_ends(values.groups.ends, COLUMN_UNIT))
    return torch.stack([magnitudes[:, [*range(run.start, run.stop), -1]].amax() for run in runs])


@with_kernel(lambda values, outputs, outer, *_: empty_transpose(values, outputs, outer))
def quantize_columns(
    values: Columns, outputs: Outputs, outer: Outer, seed: Tensor | None = None, block_rows: int = 1
) -> QTensor:
    """Quantize the transpose, with an outer scale per tensor or group, or none. All past the last group is zero."""
    x, q, block = _transposed(values), empty_transpose(values, outputs, outer), outputs.format.block
    rows, groups = x.flatten(0, -2), q.column_groups

    def spread(scale: Tensor | None) -> Tensor:
        if scale is None:
            return x.new_ones(())
        if groups is None:
            return per_row(scale, outer.per, x.shape, None).reshape(-1, 1)
        return per_column(scale, groups.ends, x.shape[1], 1)[::block]

    options = outputs.scale_rounding, block_rows, noise_like(rows, seed)
    parts = arithmetic.encode(rows, outputs.format, (spread(outer.encode), spread(outer.decode)), *options)
    codes, scales = (torch.unflatten(part, 0, x.shape[:-1]) for part in parts)
    if groups is None or q.layout == "plain":
        return replace(q, codes=codes, scales=lay_out(scales, None, q.layout))
    return replace(q, codes=codes, scales=lay_out_columns(scales, groups.ends // block, q.layout, q.scales.shape[0]))


def empty_tiles(q: QTensor, dtype: torch.dtype) -> Operand:
    assert q.column_groups is not None
    return Operand(
        q.codes.new_empty(q.column_groups.rows.tile_count, q.shape[0], TILE_ROWS, dtype=dtype), group_scales(q)
    )


@with_kernel(empty_tiles)
def decode_columns(q: QTensor, dtype: torch.dtype) -> Operand:
    """Decode q, which has column groups, to tiles [tiles, C, 128] like `gather_transposed`'s, scaled per group."""
    groups, outer = q.column_groups, None
    assert groups is not None
    if q.outer_scale is not None:
        outer = per_column(q.outer_scale, groups.ends, q.shape[1], 1)[:: q.number_format.block]
    values = arithmetic.decode(q.codes, q.plain_scales(), q.number_format, outer, 1 / gain(dtype))
    tiles = values.new_zeros(len(values), groups.rows.tile_count * TILE_ROWS)
    shifts = starts_of(groups.rows.tile_ends) * TILE_ROWS - starts_of(groups.ends)
    used = int(groups.ends[-1])
    tiles[:, torch.arange(used, device=q.device) + per_column(shifts, groups.ends, used, 0)] = values[:, :used]
    return Operand(tiles.unflatten(1, (-1, TILE_ROWS)).transpose(0, 1).contiguous().to(dtype), group_scales(q))


def group_scales(q: QTensor) -> Tensor | None:
    """The outer scale of each of q's column groups."""
    assert q.column_groups is not None
    return None if q.outer_scale is None else q.outer_scale.expand(len(q.column_groups.ends)).contiguous()
