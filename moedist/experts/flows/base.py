"""`Flow`: the steps that passes.py needs, and the values that pass between them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from moedist.gemm.grouped import multiply_rows, sum_outer_products
from moedist.quant.encoded import Operand
from moedist.quant.groups import Groups, make_groups
from moedist.router.order import order_pairs
from moedist.router.routing import Routing


@dataclass(frozen=True)
class Pairs:
    """A rank's (row, expert) pairs: their groups, and the `source`, `position` and `weights` of their `Order`."""

    groups: Groups
    source: Tensor
    position: Tensor
    weights: Tensor

    @classmethod
    def of(cls, routing: Routing, experts: range, room: int) -> Self:
        order = order_pairs(routing, experts, room)
        assert order.weights is not None
        return cls(make_groups(order.ends, room), order.source, order.position, order.weights)


class Hidden(NamedTuple):
    """What the activation's backward gives: h and dz as rows, dz as an operand with its row factor, and dw."""

    h: Any
    dz: Any
    dz_operand: Any
    dz_factor: Tensor | None
    d_weights: Tensor


@dataclass(frozen=True)
class Transposed:
    """A weight's backward operand, made ahead of time."""

    operand: Any


class Flow(ABC):
    """A matrix passes between the steps as *rows* or as an *operand*.

    Rows are the form in which it is sent and kept: a tensor or a `QTensor`. An operand lives only until its GEMM has
    run; it is an `Operand`, or a `QTensor` in flows whose GEMMs read codes. GEMM results are in `dtype`.
    """

    dtype: torch.dtype

    @abstractmethod
    def encode_tokens(self, x: Tensor, gradient: bool = False) -> Any:
        """As rows."""

    @abstractmethod
    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[Any, Any]:
        """The forward's operand, and if `keep`, what `transposed_weight` needs."""

    @abstractmethod
    def transposed_weight(self, kept: Any) -> Any:
        """The operand of the input gradient."""

    @abstractmethod
    def gather(self, tokens: Any, pairs: Pairs, gradient: bool = False) -> Any:
        """Each pair's token, as an operand."""

    @abstractmethod
    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Any:
        """h, as an operand."""

    @abstractmethod
    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden: ...

    @abstractmethod
    def outer_sides(self, tokens: Any, hidden: Any, pairs: Pairs, down: bool, gathered: Any = None) -> tuple[Any, Any]:
        """The operands of a weight gradient, w included: x and dz, or for `down`, dy and h.

        `gathered` is the tokens' operand, if it is at hand.
        """

    def reusable(self, kept: Any) -> Any:
        """What to keep of a weight for several backwards."""
        return Transposed(self.transposed_weight(kept))

    def decoded(self, operand: Any) -> Operand:
        return operand

    def multiply(
        self, a: Any, b: Any, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return multiply_rows(a, b, groups, self.dtype, factor, bias)

    def sum_outer(self, a: Any, b: Any, groups: Groups, dtype: torch.dtype, factor: float) -> Tensor:
        return sum_outer_products(a, b, groups, dtype, factor)
