"""The launch shapes of csrc/multiply.cuh, and how one is chosen: by a rule for up to 16 tokens, else by a table."""

import functools
import itertools
import math
from typing import NamedTuple, Self, TypeVar

from moedist.runtime.gpu import Gpu
from moedist.runtime.sizes import cdiv
from moedist.w4a16.tiled import TILE_BYTES, TILE_COLUMNS, TILE_ROWS

T = TypeVar("T")
STATIC_SHARED_BYTES = 1024  # at least what experts.cu declares


class Shape(NamedTuple):
    """A block has `row_warps` × `sum_warps` warps: the former split its `row_tiles` of W, and the latter K.

    A cluster of `sum_blocks` blocks splits K further.
    """

    token_tiles: int
    row_tiles: int
    row_warps: int
    sum_warps: int
    stages: int
    sum_blocks: int = 1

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
        if self.sum_blocks > 1 and not gpu.has_clusters:
            return self._replace(sum_blocks=1).within(gpu)
        if self.shared_bytes + STATIC_SHARED_BYTES <= gpu.shared_bytes:
            return self
        if self.sum_warps > 1:
            return self._replace(sum_warps=self.sum_warps // 2).within(gpu)
        return self._replace(stages=self.stages - 1).within(gpu)


# The rule's constants, fitted to the times of 25 matrices on an H100. Costs are in columns of one tile of W's rows.
X_COST = 0.5  # for reading a column of one tile of tokens
CLUSTER_COST = 12288  # for adding up a cluster's sums
LONE_FACTOR = 1.2  # for a block that has no other beside it to fill its waits
LONG_SUM = 8192  # the columns that keep eight warps busy
MAX_HEIGHT = {1: 2, 2: 7}  # the most tiles of rows in a block, for one and for two tiles of tokens

# Chosen by timing some 500 shapes on an H100. The outer keys count tokens, and the inner ones the tiles of rows per
# multiprocessor. A key is the largest count that its entry serves, and the last entry takes all larger ones.
DENSE = {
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


def dense_shape(tokens: int, rows: int, columns: int, gpu: Gpu) -> Shape:
    if tokens <= 16:
        return _balanced(1 if tokens <= 8 else 2, cdiv(int(rows), TILE_ROWS), int(columns), gpu).within(gpu)
    return _look_up(DENSE, tokens, cdiv(rows, TILE_ROWS) * cdiv(tokens, max(DENSE)), gpu)


@functools.cache
def _balanced(token_tiles: int, row_tiles: int, columns: int, gpu: Gpu) -> Shape:
    """The shape that leaves the busiest multiprocessor the least to read. With so few tokens that decides the time.

    Each block reads all of x, so tall blocks read less in all, but share out less evenly. Halving K evens them out.
    """

    def blocks(height: int, sum_blocks: int) -> int:
        return cdiv(cdiv(row_tiles, height) * sum_blocks, gpu.multiprocessors)

    def cost(choice: tuple[int, int]) -> float:
        height, sum_blocks = choice
        reading = blocks(*choice) * (height + X_COST * token_tiles) * columns / sum_blocks
        return reading * (LONE_FACTOR if blocks(*choice) == 1 else 1) + CLUSTER_COST * (sum_blocks > 1)

    splits = (1, 2) if gpu.has_clusters else (1,)
    height, sum_blocks = min(itertools.product(range(1, MAX_HEIGHT[token_tiles] + 1), splits), key=cost)
    count = blocks(height, sum_blocks)
    row_warps = 1 if height == 1 or (height <= 3 and count <= 2) else 2
    warps = 8 if count == 1 and (row_warps == 2 or columns // sum_blocks >= LONG_SUM) else 4
    return Shape(token_tiles, height, row_warps, warps // row_warps, 3, sum_blocks)


def _largest_mean(load: int) -> float:
    """The mean for which mean + 3·√mean is `load`."""
    return (math.sqrt(load + 2.25) - 1.5) ** 2


def routed_shape(tokens: int, top_k: int, experts: int, rows: int, gpu: Gpu) -> Shape:
    """Choose a shape for a load three standard deviations above uniform routing's. Busier experts take more passes."""
    loads = (most for most in ROUTED if tokens <= most or tokens * top_k <= int(_largest_mean(most) * experts))
    load = next(loads, max(ROUTED))
    return _look_up(ROUTED, load, cdiv(rows, TILE_ROWS) * min(experts, tokens * top_k), gpu)
