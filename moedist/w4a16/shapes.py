"""The launch shapes of csrc/multiply.cuh, and the table that chooses among them."""

import math
from typing import NamedTuple, Self, TypeVar

from moedist.runtime.gpu import Gpu
from moedist.runtime.sizes import cdiv
from moedist.w4a16.tiled import TILE_BYTES, TILE_COLUMNS, TILE_ROWS

T = TypeVar("T")
STATIC_SHARED_BYTES = 1024  # at least what experts.cu declares


class Shape(NamedTuple):
    """A block has `row_warps` × `sum_warps` warps: the former split its `row_tiles` of W, and the latter K."""

    token_tiles: int
    row_tiles: int
    row_warps: int
    sum_warps: int
    stages: int

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles

    @property
    def rows(self) -> int:
        return self.row_tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.sum_warps

    @property
    def shared_bytes(self) -> int:
        stage = self.tokens * TILE_COLUMNS * 2 + self.row_tiles * TILE_BYTES
        partial_sums = self.tokens * (self.rows + 4) * 4
        return self.sum_warps * max(self.stages * stage, partial_sums)

    def within(self, gpu: Gpu) -> Self:
        """Shrink the shape to fit a GPU with less shared memory than an H100, by keeping less of K in flight."""
        if self.shared_bytes + STATIC_SHARED_BYTES <= gpu.shared_bytes:
            return self
        if self.sum_warps > 1:
            return self._replace(sum_warps=self.sum_warps // 2).within(gpu)
        return self._replace(stages=self.stages - 1).within(gpu)


# Chosen by timing some 500 shapes on an H100. The outer keys count tokens, and the inner ones the tiles of rows per
# multiprocessor. A key is the largest count that its entry serves, and the last entry takes all larger ones.
DENSE = {
    8: {4: Shape(1, 1, 1, 4, 3), 5: Shape(1, 2, 2, 2, 3)},
    16: {3: Shape(2, 1, 1, 4, 3), 4: Shape(2, 2, 1, 4, 3), 8: Shape(2, 4, 2, 2, 3), 9: Shape(2, 7, 2, 2, 3)},
    32: {
        1: Shape(2, 1, 1, 4, 3),
        2: Shape(4, 2, 1, 4, 3),
        4: Shape(4, 4, 1, 4, 3),
        7: Shape(4, 7, 2, 4, 3),
        8: Shape(4, 8, 2, 2, 3),
    },
    64: {
        1: Shape(4, 1, 1, 4, 3),
        2: Shape(4, 4, 2, 4, 4),
        4: Shape(8, 4, 2, 4, 2),
        7: Shape(8, 7, 2, 4, 2),
        8: Shape(8, 8, 4, 2, 3),
        14: Shape(8, 14, 4, 2, 3),
        21: Shape(8, 8, 4, 1, 3),
        22: Shape(8, 14, 4, 2, 3),
    },
}
ROUTED = {
    8: {12: Shape(1, 2, 2, 2, 3), 13: Shape(1, 8, 4, 1, 4)},
    16: {1: Shape(2, 8, 4, 1, 4)},
    32: {1: Shape(4, 8, 4, 1, 3)},
    64: {1: Shape(8, 8, 4, 1, 3)},
}


def _look_up(table: dict[int, dict[int, Shape]], tokens: int, row_tiles: int, gpu: Gpu) -> Shape:
    """Choose a shape. `row_tiles` counts a tile once for each block of tokens, or expert, that it is multiplied for."""
    return _first_to_hold(_first_to_hold(table, tokens), cdiv(row_tiles, gpu.multiprocessors)).within(gpu)


def _first_to_hold(table: dict[int, T], count: int) -> T:
    return table[next((most for most in table if most >= count), max(table))]


def dense_shape(tokens: int, rows: int, gpu: Gpu) -> Shape:
    return _look_up(DENSE, tokens, cdiv(rows, TILE_ROWS) * cdiv(tokens, max(DENSE)), gpu)


def _largest_mean(load: int) -> float:
    """The mean for which mean + 3·√mean is `load`."""
    return (math.sqrt(load + 2.25) - 1.5) ** 2


def routed_shape(tokens: int, top_k: int, experts: int, rows: int, gpu: Gpu) -> Shape:
    """Choose a shape for a load three standard deviations above uniform routing's. Busier experts take more passes."""
    loads = (most for most in ROUTED if tokens <= most or tokens * top_k <= int(_largest_mean(most) * experts))
    load = next(loads, max(ROUTED))
    return _look_up(ROUTED, load, cdiv(rows, TILE_ROWS) * min(experts, tokens * top_k), gpu)
