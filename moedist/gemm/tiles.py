"""Tile shapes of the grouped GEMMs. They come from this table: nothing is tuned at run time."""

from dataclasses import dataclass

import torch

from moedist.quant.groups import TILE_ROWS
from moedist.runtime.gpu import Gpu


@dataclass(frozen=True)
class Tile:
    """One program's block of the result, m × n, and the length k of one step along the sum."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


def choose_tile(gpu: Gpu, columns: int, operand: torch.dtype, result: torch.dtype) -> Tile:
    """The tile for a result that is `columns` wide. A step is 128 bytes of each operand row."""
    k = 128 // operand.itemsize
    if operand == torch.float32 or gpu.shared_bytes < 200 * 1024:
        return Tile(TILE_ROWS, 64, k, warps=4 if operand != torch.float32 else 8, stages=2)
    if columns <= 128:
        return Tile(TILE_ROWS, 128, k, warps=8, stages=4)
    return Tile(TILE_ROWS, 256, k, warps=8, stages=4 if gpu.is_hopper and result.itemsize == 2 else 3)
