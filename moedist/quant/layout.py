"""The blocked layout of scales, and its inverse.

Block-scaled tensor cores read scales in 512-byte atoms of 128 rows × 4 columns. Each group of rows, or each matrix of
a stack, starts a new atom row, and all padding is zero.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moedist.quant.groups import TILE_ROWS, Groups
from moedist.sizes import cdiv, round_up

LAYOUTS = ("plain", "blocked")


def tile_count(shape: Sequence[int], groups: Groups | None) -> int:
    """The tiles of a buffer [rows, C] with `groups`, or of a stack [..., N, C] without."""
    return math.prod(shape[:-2]) * cdiv(shape[-2], TILE_ROWS) if groups is None else groups.tile_count


def blocked_shape(shape: Sequence[int], groups: Groups | None) -> tuple[int, ...]:
    """The shape that plain scales [..., N, C] take: flat, but for a stack's leading dimensions."""
    return (*shape[:-2], tile_count(shape[-2:], groups) * TILE_ROWS * round_up(shape[-1], 4))


def padded_rows(shape: Sequence[int], groups: Groups | None, device: torch.device) -> Tensor:
    """int64 [all rows], each row's index once groups or matrices are padded to whole tiles."""
    if groups is not None:
        return groups.padded_rows()
    matrix = torch.arange(math.prod(shape[:-2]), device=device)[:, None]
    return (matrix * round_up(shape[-2], TILE_ROWS) + torch.arange(shape[-2], device=device)).flatten()


def _offsets(shape: Sequence[int], groups: Groups | None, device: torch.device) -> Tensor:
    row, column = padded_rows(shape, groups, device)[:, None], torch.arange(shape[-1], device=device)
    atom = row // 128 * (round_up(shape[-1], 4) // 4) + column // 4
    return (atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4).view(*shape)


def to_blocked(scales: Tensor, groups: Groups | None = None) -> Tensor:
    """Plain scales [..., N, C] in the blocked layout. The tail is left out."""
    live = slice(None if groups is None else int(groups.ends[-1]))
    blocked = scales.new_zeros(blocked_shape(scales.shape, groups))
    blocked.view(-1)[_offsets(scales.shape, groups, scales.device)[live]] = scales[live]
    return blocked


def from_blocked(blocked: Tensor, shape: Sequence[int], groups: Groups | None = None) -> Tensor:
    """Back to plain scales of `shape`, with zeros in the tail."""
    offsets = _offsets(shape, groups, blocked.device)
    if groups is None:
        return blocked.flatten()[offsets]
    return groups.without_tail(blocked[groups.without_tail(offsets)])
