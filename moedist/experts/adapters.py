"""Adapters (LoRA): a low-rank term beside each of the experts' two matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moedist.gemm.low_rank import expand_into, low_rank_wgrad, shrink
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand


@dataclass
class AdapterSettings:
    """What `add_adapters` was given, and whether the terms are added at present."""

    rank: int
    alpha: float
    enabled: bool = True


class LowRank(NamedTuple):
    """The term scale · x·Aᵀ·Bᵀ beside G matrices [N, K], with `a` [G, rank, K] and `b` [G, N, rank].

    B's rows are in the order of an `Mlp`'s, however the module stores its own matrix.
    """

    a: Tensor
    b: Tensor
    scale: float

    @property
    def transposed(self) -> "LowRank":
        """The term of the dgrad."""
        return LowRank(self.b.mT, self.a.mT, self.scale)

    def shrunk(self, x: Operand, groups: Groups) -> Tensor:
        """scale · x·Aᵀ, float32 [pairs, rank]."""
        return shrink(x, self.a, groups, self.scale)

    def add_to(self, out: Tensor, x: Operand, groups: Groups, factor: Tensor | None = None) -> Tensor:
        """Add each row's term, times its `factor`, to a GEMM's result, and return `shrunk`."""
        expand_into(out, shrunk := self.shrunk(x, groups), self.b, groups, factor)
        return shrunk


class Adapters(NamedTuple):
    """The terms of an `Mlp`'s two matrices."""

    up: LowRank | None = None
    down: LowRank | None = None

    @property
    def tensors(self) -> list[Tensor | None]:
        """A and B of each matrix, or nothing if neither has a term."""
        return [each for term in self for each in (term or (None, None))[:2]] if any(self) else []

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> "Adapters":
        return Adapters(*(term and LowRank(convert(term.a), convert(term.b), term.scale) for term in self))


NO_ADAPTERS = Adapters()


def a_gradient(x: Operand, d_shrunk: Tensor, groups: Groups, factor: Tensor | None, mean: float) -> Tensor:
    """A's gradient in float32, from a GEMM's input and the `shrunk` of its dgrad."""
    return low_rank_wgrad(x, d_shrunk, groups, factor, mean, True)


def b_gradient(d_out: Operand, shrunk: Tensor, groups: Groups, factor: Tensor | None, mean: float) -> Tensor:
    """B's gradient in float32, from that of a GEMM's result and the `shrunk` of its forward."""
    return low_rank_wgrad(d_out, shrunk, groups, factor, mean, False)
