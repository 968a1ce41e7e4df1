"""The layouts of block scales, and their inverses. layout_device.py has the same offsets in Triton.

Block-scaled tensor cores read scales in *atoms* of a few rows and columns. Each group of rows, each matrix of a stack
and each group of columns starts new atoms, and all padding is zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.quant.groups import TILE_ROWS, Groups, padded_ends, starts_of
from moedist.runtime.sizes import round_up


@dataclass(frozen=True)
class Layout:
    """A layout pads a matrix to multiples of `rows` and `columns`; `offset` takes (row, column, padded columns)."""

    rows: int
    columns: int
    offset: Callable[[Tensor, Tensor, Tensor | int], Tensor]


def _blocked(r: Tensor, c: Tensor, columns: Tensor | int) -> Tensor:
    return r // 128 * 128 * columns + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def _aiter(r: Tensor, c: Tensor, columns: Tensor | int) -> Tensor:
    return r // 32 * 32 * columns + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16


LAYOUTS = {
    "plain": Layout(1, 1, lambda r, c, columns: r * columns + c),
    "blocked": Layout(128, 4, _blocked),
    "aiter": Layout(256, 8, _aiter),
}


def row_unit(layout: str | None) -> int:
    """The multiple of rows to which kernels pad each matrix of a stack. Groups pad to whole tiles in every layout."""
    return max(TILE_ROWS, LAYOUTS[layout or "plain"].rows)


def tile_count(shape: Sequence[int], groups: Groups | None, layout: str | None = None) -> int:
    """Count the row tiles of a buffer [rows, C] with `groups`, or of a stack [..., N, C] without."""
    if groups is not None:
        return groups.tile_count
    return math.prod(shape[:-2]) * round_up(shape[-2], row_unit(layout)) // TILE_ROWS


def laid_out_shape(shape: Sequence[int], groups: Groups | None, layout: str) -> tuple[int, ...]:
    """The shape of scales [..., N, C] in `layout`. Every layout but "plain" flattens each matrix."""
    if layout == "plain":
        return tuple(shape)
    rows = tile_count(shape[-2:], groups, layout) * TILE_ROWS
    return (*shape[:-2], rows * round_up(shape[-1], LAYOUTS[layout].columns))


def padded_rows(shape: Sequence[int], groups: Groups | None, layout: str, device: torch.device) -> Tensor:
    """Return each row's index, as int64 [all rows], once groups or matrices are padded to whole tiles."""
    if groups is not None:
        return groups.padded_rows()
    matrix = torch.arange(math.prod(shape[:-2]), device=device)[:, None]
    return (matrix * round_up(shape[-2], row_unit(layout)) + torch.arange(shape[-2], device=device)).flatten()


def _offsets(shape: Sequence[int], groups: Groups | None, layout: str, device: torch.device) -> Tensor:
    row, column = padded_rows(shape, groups, layout, device)[:, None], torch.arange(shape[-1], device=device)
    return LAYOUTS[layout].offset(row, column, round_up(shape[-1], LAYOUTS[layout].columns)).view(*shape)


def lay_out(scales: Tensor, groups: Groups | None, layout: str) -> Tensor:
    """Rearrange plain scales [..., N, C] into `layout`. Rows past the last group are left out, or zeroed if plain."""
    if layout == "plain":
        return scales if groups is None else groups.without_tail(scales)
    live = slice(None if groups is None else int(groups.ends[-1]))
    out = scales.new_zeros(laid_out_shape(scales.shape, groups, layout))
    out.view(-1)[_offsets(scales.shape, groups, layout, scales.device)[live]] = scales[live]
    return out


def to_plain(scales: Tensor, shape: Sequence[int], groups: Groups | None, layout: str) -> Tensor:
    """Undo `lay_out`, giving plain scales of `shape`."""
    if layout == "plain":
        return scales
    offsets = _offsets(shape, groups, layout, scales.device)
    return scales.flatten()[offsets] if groups is None else groups.without_tail(scales[groups.without_tail(offsets)])


def _column_offsets(shape: Sequence[int], ends: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Return the offsets of scales [R, C] whose groups end at the columns `ends`, and which columns are in a group."""
    unit, row, column = LAYOUTS[layout], *(torch.arange(size, device=ends.device) for size in shape)
    padded = padded_ends(ends, unit.columns).long()
    group = torch.searchsorted(ends.long(), column, right=True).clamp_max(len(ends) - 1)
    start, width = starts_of(padded)[group], (padded - starts_of(padded))[group]
    offsets = start * round_up(shape[0], unit.rows) + unit.offset(row[:, None], column - starts_of(ends)[group], width)
    return offsets, column < ends[-1]


def lay_out_columns(scales: Tensor, ends: Tensor, layout: str, size: int) -> Tensor:
    """Lay out plain scales [R, C] whose groups lie along the columns, each group by itself, in `size` bytes."""
    offsets, live = _column_offsets(scales.shape, ends, layout)
    return scales.new_zeros(size).index_put_((offsets[:, live],), scales[:, live])


def columns_to_plain(scales: Tensor, shape: Sequence[int], ends: Tensor, layout: str) -> Tensor:
    """Undo `lay_out_columns`, giving plain scales of `shape`."""
    offsets, live = _column_offsets(shape, ends, layout)
    return scales[offsets * live] * live
