"""The plan of an all-to-all: which rows each token takes, and how many go to each rank, found from the bitmap alone."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.comm.packing import Run
from moedist.config import ExchangeConfig
from moedist.router.maps import bitmap_to_bytemap
from moedist.router.routing import Routing
from moedist.runtime.kernels import with_kernel
from moedist.runtime.sizes import cdiv


@dataclass(frozen=True)
class Sharding:
    """What stays the same from one exchange of a layer to the next. `experts` are those of this rank."""

    experts: range
    ranks: int
    options: ExchangeConfig

    @property
    def num_experts(self) -> int:
        return len(self.experts) * self.ranks

    @property
    def room(self) -> int | None:
        """With budgets, the rows that a chunk has for each rank."""
        return None if self.options.max_rows is None else cdiv(self.options.max_rows, self.options.chunks)

    def runs(self, tokens: int) -> list[Run]:
        """Split this rank's tokens into chunks, which travel one after the other. By default one holds them all."""
        bounds = [tokens * part // self.options.chunks for part in range(self.options.chunks + 1)]
        return [(start, stop - start) for start, stop in itertools.pairwise(bounds)]


def empty_plan(routing: Routing, sharding: Sharding, blank: Tensor) -> tuple[Tensor, Tensor]:
    tokens, top_k = routing.weights.shape
    return blank.new_empty(tokens, min(top_k, sharding.ranks)), blank.new_empty(sharding.ranks, blank.shape[1])


@with_kernel(empty_plan)
def plan_rows(routing: Routing, sharding: Sharding, blank: Tensor) -> tuple[Tensor, Tensor]:
    """Return the position of each token's rows in their chunk, and the header for each rank. Both are int32.

    position: [T, min(k, W)], for a token's ranks in ascending order, and then −1. A chunk's rows are listed by rank,
        and by token within a rank. With budgets each rank has `room` rows, and a token that does not fit gets none.
    headers: [W, ·], copies of `blank` [1, ·] that begin with each chunk's number of rows and of (row, expert) pairs.
    """
    position, headers = empty_plan(routing, sharding, blank)
    position.fill_(-1)
    headers.copy_(blank)
    pairs = bitmap_to_bytemap(routing.bitmap, routing.num_experts).unflatten(1, (sharding.ranks, -1)).sum(2)
    slots = (pairs > 0).cumsum(1) - 1
    hits = (pairs > 0) & (slots < position.shape[1])
    for chunk, (first, count) in enumerate(sharding.runs(len(position))):
        own, room = hits[first : first + count], sharding.room
        rows, places = own.sum(0), own.cumsum(0) - 1
        headers[:, 2 * chunk], headers[:, 2 * chunk + 1] = rows, pairs[first : first + count].sum(0)
        token, rank = own.nonzero(as_tuple=True)
        place = places[token, rank]
        row = (
            (rows.cumsum(0) - rows)[rank] + place
            if room is None
            else torch.where(place < room, rank * room + place, -1)
        )
        position[first + token, slots[first + token, rank]] = row.int()
    return position, headers
