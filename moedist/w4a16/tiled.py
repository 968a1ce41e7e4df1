"""`Tiled`: NVFP4 weights in the order in which csrc/ reads them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.quant.formats import BLOCK
from moedist.runtime.sizes import cdiv

TILE_ROWS, TILE_COLUMNS = 16, 128
CODE_BYTES, TILE_BYTES = 1024, 1152


class Tiled(NamedTuple):
    """G matrices [N, K], padded with zeros to tiles of 16 × 128 values.

    tiles: uint8 [G, ⌈N/16⌉, ⌈K/128⌉, 1152]. The code of a tile's value (n, k) is in byte 64·n + k // 2, and its block
        scale is byte 1024 + 16·(n % 8) + 4·(k // 32) + 2·(n // 8) + k // 16 % 2.
    outer_scale: float32 [G], each matrix's global scale, or [G, 2] if the two halves of its rows have one each.
    """

    tiles: Tensor
    outer_scale: Tensor
    rows: int
    columns: int

    def row_scales(self) -> Tensor:
        """The outer scale of each row, [G, N]."""
        parts = self.outer_scale.view(self.outer_scale.shape[0], -1, 1)
        return parts.expand(-1, -1, self.rows // parts.shape[1]).flatten(1)

    def plain(self) -> tuple[Tensor, Tensor]:
        """The codes [G, N, K'/2] and the block scales [G, N, K'/16], where K' is K rounded up to whole blocks."""
        codes = self.tiles[..., :CODE_BYTES].unflatten(-1, (TILE_ROWS, -1))
        scales = self.tiles[..., CODE_BYTES:].unflatten(-1, (8, 4, 2, 2)).movedim(-2, 3).flatten(3, 4).flatten(-2)
        blocks = cdiv(self.columns, BLOCK)
        return _joined(codes, self.rows, blocks * BLOCK // 2), _joined(scales, self.rows, blocks)


def tiles_shape(matrices: int, rows: int, columns: int) -> tuple[int, ...]:
    return matrices, cdiv(rows, TILE_ROWS), cdiv(columns, TILE_COLUMNS), TILE_BYTES


def to_tiles(codes: Tensor, scales: Tensor) -> Tensor:
    """Pack plain codes and scales into tiles, which undoes `Tiled.plain`."""
    by_lane = _cut(scales, TILE_COLUMNS // BLOCK).unflatten(-1, (4, 2)).unflatten(3, (2, 8)).movedim(3, -2)
    return torch.cat([_cut(codes, TILE_COLUMNS // 2).flatten(3), by_lane.flatten(3)], -1)


def _cut(stack: Tensor, width: int) -> Tensor:
    """Pad and cut a stack [G, N, C] into tiles [G, ⌈N/16⌉, ⌈C/width⌉, 16, width]."""
    padded = F.pad(stack, (0, -stack.shape[2] % width, 0, -stack.shape[1] % TILE_ROWS))
    return padded.unflatten(2, (-1, width)).unflatten(1, (-1, TILE_ROWS)).transpose(2, 3)


def _joined(cut: Tensor, rows: int, columns: int) -> Tensor:
    stack = cut.transpose(2, 3).flatten(3).flatten(1, 2)
    return stack[:, :rows, :columns].clone(memory_format=torch.contiguous_format)
