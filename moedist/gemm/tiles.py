"""Tile shapes of the grouped GEMMs. They come from these rules, and nothing is tuned at run time."""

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

    @property
    def options(self) -> dict[str, int]:
        """The tile as a launch's keywords."""
        return {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}


def choose_tile(gpu: Gpu, columns: int, operand: torch.dtype, result: torch.dtype) -> Tile:
    """The tile for a result that is `columns` wide. A step is 128 bytes of each operand row."""
    k = 128 // operand.itemsize
    if operand == torch.float32 or gpu.shared_bytes < 200 * 1024:
        return Tile(TILE_ROWS, 64, k, warps=4 if operand != torch.float32 else 8, stages=2)
    if columns <= 128:
        return Tile(TILE_ROWS, 128, k, warps=8, stages=4)
    return Tile(TILE_ROWS, 256, k, warps=8, stages=4 if gpu.is_hopper and result.itemsize == 2 else 3)


def choose_pointer_tile(gpu: Gpu, columns: int, operand: torch.dtype, lean: bool, wgrad: bool = False) -> Tile:
    """The same on a GPU without TMA. A GEMM is `lean` if its fixed sizes are multiples of 128, and it has no bias.

    A warp's 64 × 64 sums and a step's addresses leave almost no registers, so a GEMM that needs more of them gets a
    narrower tile, more warps or a shorter step.
    """
    k, stages = 128 // operand.itemsize, 2 if gpu.is_amd or gpu.shared_bytes < 96 * 1024 else 3
    if operand == torch.float32:
        return Tile(TILE_ROWS, 64, k, warps=8, stages=stages)
    n = 64 if columns <= 64 or columns % 8 else 128  # results of an odd width are stored one by one
    if operand.itemsize == 1 and wgrad:  # it keeps the bulk of a promoted sum beside the running one
        return Tile(TILE_ROWS, n, k, warps=8, stages=stages)
    if operand.itemsize == 1:
        return Tile(TILE_ROWS, 64, k, warps=4, stages=stages)
    if lean or gpu.is_amd:
        return Tile(TILE_ROWS, n, k, warps=4, stages=stages)
    return Tile(TILE_ROWS, n, k // 2, warps=4, stages=stages + 1)
