"""`Groups`: ragged runs of rows, cut into tiles on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.runtime.kernels import with_kernel

TILE_ROWS = 128
COLUMN_UNIT = 32  # 16 bytes of codes, to which tensor cores need a group's start aligned


@dataclass(frozen=True)
class Groups:
    """Consecutive groups of rows in a buffer that may have a *tail* of unused rows after the last group.

    A tile is up to 128 rows of one group. It is a GEMM's unit of work, and the unit to which blocked scales and
    transposed operands are padded. The rows themselves are never padded.

    ends: int32 [G], where each group's rows end.
    tile_ends: int32 [G], where each group's tiles end.
    tiles: int32 [max_tiles, 3], each tile's group, first row and end row. Spare tiles are all zero.
    rows: the buffer's row count.

    Sizes 130, 0 and 5 give ends = [130, 130, 135], tile_ends = [2, 2, 3] and the tiles (0, 0, 128), (0, 128, 130) and
    (2, 130, 135).
    """

    ends: Tensor
    tile_ends: Tensor
    tiles: Tensor
    rows: int

    def __len__(self) -> int:
        return self.ends.shape[0]

    @property
    def tile_count(self) -> int:
        """The number of tiles, spare ones included."""
        return self.tiles.shape[0]

    def group_of_rows(self) -> Tensor:
        """Return each row's group, as int64 [rows]. Rows of the tail get G."""
        row = torch.arange(self.rows, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, row, right=True)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat one value per group [G] for each of its rows, giving [rows] with zeros in the tail."""
        return torch.cat([values, values.new_zeros(1)])[self.group_of_rows()]

    def without_tail(self, rows: Tensor) -> Tensor:
        """Return `rows` [rows, C] with zeros in the tail."""
        return torch.where((self.group_of_rows() < len(self))[:, None], rows, 0)

    def padded_rows(self) -> Tensor:
        """Return each row's int64 index once every group is padded to whole tiles. It is meaningless in the tail."""
        padding = self.tile_ends * TILE_ROWS - self.ends
        return torch.arange(self.rows, device=self.ends.device) + self.spread(starts_of(padding))

    def slices(self) -> list[slice]:
        """Each group's rows."""
        return slices_of(self.ends)


@dataclass(frozen=True)
class ColumnGroups:
    """The groups of a matrix that was transposed, and so lie along its columns. Each is padded with zeros.

    rows: the groups as they were.
    ends: int32 [G], where each group's values end, padded to COLUMN_UNIT.
    scale_ends: int32 [G], the same, padded so that its scales fill whole atoms of their layout.

    Sizes 130, 0 and 5 give ends = [160, 160, 192], and with NVFP4's blocked scales, scale_ends = [192, 192, 256].
    """

    rows: Groups
    ends: Tensor
    scale_ends: Tensor

    def positions(self) -> Tensor:
        """Return the int64 column of each row that is in a group. It waits for the device, so it is for references."""
        shifts = self.rows.spread(starts_of(self.ends) - starts_of(self.rows.ends))
        return (torch.arange(self.rows.rows, device=shifts.device) + shifts)[: int(self.rows.ends[-1])]


def starts_of(ends: Tensor) -> Tensor:
    return torch.cat([ends.new_zeros(1), ends[:-1]])


def slices_of(ends: Tensor) -> list[slice]:
    """Turn group ends into slices. It waits for the device, so only references use it."""
    return [slice(*bounds) for bounds in zip(starts_of(ends).tolist(), ends.tolist(), strict=True)]


def max_padded(rows: int, groups: int, unit: int) -> int:
    """The most rows that the groups can take once padded to `unit`, so that no size has to be read from the device."""
    return (rows + (unit - 1) * groups) // unit * unit


def max_tiles(rows: int, groups: int) -> int:
    return max_padded(rows, groups, TILE_ROWS) // TILE_ROWS


def empty_groups(offsets: Tensor, rows: int) -> Groups:
    tiles = offsets.new_empty(max_tiles(rows, offsets.shape[0]), 3)
    return Groups(torch.empty_like(offsets), torch.empty_like(offsets), tiles, rows)


@with_kernel(empty_groups)
def make_groups(offsets: Tensor, rows: int) -> Groups:
    """Build groups from contiguous int32 ends, clamping any that fall or overrun so that kernels stay in bounds."""
    ends = offsets.clamp(0, rows).cummax(0).values
    counts = (ends - starts_of(ends) + TILE_ROWS - 1) // TILE_ROWS
    tile_ends = counts.cumsum(0).int()
    group = torch.repeat_interleave(counts.long())
    start = starts_of(ends)[group] + TILE_ROWS * (
        torch.arange(len(group), device=ends.device) - starts_of(tile_ends)[group]
    )
    tiles = ends.new_zeros(max_tiles(rows, len(ends)), 3)
    tiles[: len(group)] = torch.stack([group, start, torch.minimum(start + TILE_ROWS, ends[group])], 1)
    return Groups(ends, tile_ends, tiles, rows)


@with_kernel(lambda ends, _: torch.empty_like(ends))
def padded_ends(ends: Tensor, unit: int) -> Tensor:
    """Where the groups end once each is padded to a multiple of `unit`."""
    return ((ends - starts_of(ends) + unit - 1) // unit * unit).cumsum(0).int()


@with_kernel(lambda values, groups: values.new_empty(len(groups)))
def group_amax(values: Tensor, groups: Groups) -> Tensor:
    """Return the float32 amax [G] of each group's float32 `values` [rows]. NaN propagates; an empty group gives 0."""
    return values.new_zeros(len(groups) + 1).scatter_reduce(0, groups.group_of_rows(), values.abs(), "amax")[:-1]


@with_kernel()
def clear_tail(buffer: Tensor, groups: Groups) -> None:
    """Zero the tail of a contiguous buffer [rows, ...], which the other kernels leave unwritten."""
    buffer[int(groups.ends[-1]) :] = 0
