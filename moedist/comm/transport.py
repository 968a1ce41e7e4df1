"""`Transport`: how tokens get to their experts' ranks (dispatch), and how the results come back (combine).

A transfer is started by one call and waited for by a later one, so that other work can be launched in between.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, Self

import torch
from torch import Tensor

from moedist.comm.wire import Rows
from moedist.gemm.permute import unpermute
from moedist.router.routing import Routing


@dataclass(frozen=True)
class Arrival(Generic[Rows]):
    """One chunk of the tokens that have come to this rank's experts, with their routing.

    pairs: room for their (row, expert) pairs.
    from_ranks: how many rows each rank sent. It is given only if other chunks have to be joined with this one.
    """

    rows: Rows
    routing: Routing
    pairs: int
    from_ranks: tuple[int, ...] | None = None


class Combine(ABC):
    """Returns the results of each received row to its token, and sums them there."""

    @abstractmethod
    def unpermute(self, results: Tensor, position: Tensor) -> Tensor:
        """Sum the `results` of each received row's pairs, as `send` takes them. `position` is that of an `Order`."""

    @abstractmethod
    def send(self, rows: Tensor, *extras: Tensor) -> None:
        """Start the return of the next chunk's rows. `extras` have a row each too, and are never quantized."""

    @abstractmethod
    def wait(self) -> list[Tensor]:
        """Wait for the transfers, and return each token's sum [T, ·] of the rows and of each extra."""


@dataclass(frozen=True)
class Transport(ABC):
    """The exchange of one forward, which its backward uses again.

    experts: those of this rank.
    backward: whether any rank needs a gradient, in which case all must take part.
    communicates: whether there are other ranks, which wait for this one.
    """

    experts: range
    backward: bool
    communicates: ClassVar[bool]

    @abstractmethod
    def dispatch(self, tokens: Rows, routing: Routing) -> Iterable[Arrival[Rows]]:
        """Start sending each token to each of its ranks once. Taking the next arrival waits for it."""

    @abstractmethod
    def dispatch_gradients(self, gradients: Rows) -> Iterable[Rows]:
        """Send the output's gradients where their tokens went."""

    @abstractmethod
    def combine(self, dtype: torch.dtype) -> Combine:
        """Begin a combine, whose sums per token will have this dtype."""


@dataclass(frozen=True)
class Local(Transport):
    """One rank holds all experts, so nothing is sent. `pairs` is the room for the tokens' pairs."""

    pairs: int
    communicates: ClassVar[bool] = False

    @classmethod
    def of(cls, routing: Routing, backward: bool) -> Self:
        """Make a transport with room for k pairs a token, so that no count has to be read from the device."""
        return cls(range(routing.num_experts), backward, routing.weights.numel())

    def dispatch(self, tokens: Rows, routing: Routing) -> list[Arrival[Rows]]:
        return [Arrival(tokens, routing, self.pairs)]

    def dispatch_gradients(self, gradients: Rows) -> list[Rows]:
        return [gradients]

    def combine(self, dtype: torch.dtype) -> Combine:
        return _LocalCombine(dtype)


class _LocalCombine(Combine):
    def __init__(self, dtype: torch.dtype):
        self._dtype, self._sums = dtype, list[Tensor]()

    def unpermute(self, results: Tensor, position: Tensor) -> Tensor:
        return unpermute(results, position, self._dtype)

    def send(self, rows: Tensor, *extras: Tensor) -> None:
        self._sums = [rows, *extras]

    def wait(self) -> list[Tensor]:
        return self._sums
