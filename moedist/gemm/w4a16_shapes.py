"""The launch shapes of csrc/multiply.cuh, and the table that chooses among them."""

import functools
from typing import NamedTuple, Self, TypeVar

from moedist.driver import Card
from moedist.quant.tiled import TILE_BYTES, TILE_COLUMNS, TILE_ROWS
from moedist.sizes import cdiv

T = TypeVar("T")
STATIC_SHARED_BYTES = 1024  # at least what experts.cu declares


class Shape(NamedTuple):
    """A block has `row_warps` × `sum_warps` warps: the former split W's rows, `warp_tiles` each, and the latter K."""

    token_tiles: int
    warp_tiles: int
    row_warps: int
    sum_warps: int
    stages: int

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_tiles * TILE_ROWS

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.sum_warps

    @property
    def shared_bytes(self) -> int:
        stage = self.tokens * TILE_COLUMNS * 2 + self.rows // TILE_ROWS * TILE_BYTES
        partial_sums = self.tokens * (self.rows + 4) * 4
        return self.sum_warps * max(self.stages * stage, partial_sums)

    def within(self, card: Card) -> Self:
        """With less of K in flight, on a card whose shared memory is smaller than an H100's."""
        if self.shared_bytes + STATIC_SHARED_BYTES <= card.shared_bytes:
            return self
        if self.sum_warps > 1:
            return self._replace(sum_warps=self.sum_warps // 2).within(card)
        return self._replace(stages=self.stages - 1).within(card)


# By token tiles, and then by the row tiles that each multiprocessor would get, up to so many.
DENSE = {
    1: {2: Shape(1, 1, 2, 4, 4), 8: Shape(1, 1, 7, 2, 4), 16: Shape(1, 2, 7, 2, 4)},
    2: {2: Shape(2, 1, 2, 4, 4), 8: Shape(2, 1, 7, 2, 4), 16: Shape(2, 2, 7, 2, 4)},
    4: {2: Shape(4, 2, 1, 4, 4), 8: Shape(4, 2, 4, 2, 4), 16: Shape(4, 4, 4, 2, 3)},
    8: {2: Shape(8, 2, 1, 4, 3), 8: Shape(8, 2, 4, 2, 4), 16: Shape(8, 4, 4, 2, 3)},
}
ROUTED = {1: Shape(1, 1, 4, 2, 4), 2: Shape(2, 2, 4, 1, 4), 4: Shape(4, 2, 4, 1, 4), 8: Shape(8, 2, 4, 1, 3)}


def _first_to_hold(table: dict[int, T], count: int) -> T:
    return table[min((most for most in table if most >= count), default=max(table))]


@functools.lru_cache(4096)
def dense_shape(tokens: int, rows: int, card: Card) -> Shape:
    by_rows = _first_to_hold(DENSE, cdiv(tokens, 8))
    return _first_to_hold(by_rows, cdiv(rows, TILE_ROWS * card.multiprocessors)).within(card)


@functools.lru_cache(4096)
def routed_shape(tokens: int, top_k: int, experts: int, rows: int, card: Card) -> Shape:
    """For twice the mean load. A busier expert takes several passes."""
    return _first_to_hold(ROUTED, cdiv(min(tokens, 2 * cdiv(tokens * top_k, experts)), 8)).within(card)
