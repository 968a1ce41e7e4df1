"""The typed values that pass between a backend's steps.

A matrix has two forms. As `Rows` it is sent and saved. As an `Input` it is ready for a GEMM, and lives only until that
has run: an `Operand`, or a `QTensor` in a backend whose GEMMs read codes.
"""

from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from moedist.quant.groups import Groups, make_groups
from moedist.quant.outputs import Operand
from moedist.quant.qtensor import QTensor, Rows
from moedist.router.order import order_pairs
from moedist.router.routing import Routing

Input = TypeVar("Input", bound=Operand | QTensor)


@dataclass(frozen=True)
class Pairs:
    """This rank's (row, expert) pairs, sorted by expert. The other fields are those of an `Order`."""

    groups: Groups
    source: Tensor
    position: Tensor
    weights: Tensor

    @classmethod
    def of(cls, routing: Routing, experts: range, room: int) -> Self:
        order = order_pairs(routing, experts, room)
        return cls(make_groups(order.ends, room), order.source, order.position, order.weights)


@dataclass(frozen=True)
class SavedChunk(Generic[Rows]):
    """What the backward needs of one chunk: its tokens as they arrived, and z, the pre-activation of each pair.

    up_shrunk, down_shrunk: each pair's x and h in the rank of that matrix's adapter, if it has one.
    """

    tokens: Rows
    z: Operand
    pairs: Pairs
    up_shrunk: Tensor | None = None
    down_shrunk: Tensor | None = None


@dataclass(frozen=True)
class DgradInputs(Generic[Input]):
    """What `up_dgrad` takes of one chunk, and `d_weights`, the gradient of each pair's routing weight.

    dz_factor: the routing weights, if they are not in `dz`, and in the recomputed h, already.
    """

    pairs: Pairs
    dz: Input
    dz_factor: Tensor | None
    d_weights: Tensor


@dataclass(frozen=True)
class WgradInputs(Generic[Rows, Input]):
    """The two matrices whose product is one weight's gradient: x and dz for the up GEMM, or dy and h for the down one.

    tokens: x or dy, one row per received token.
    hidden: dz or h, one row per pair.
    down: whether these are the down GEMM's, so that the gradient is `tokens`.
    permuted: `tokens` with one row per pair, if an earlier step has made that.
    """

    tokens: Rows
    hidden: Rows
    pairs: Pairs
    down: bool
    permuted: Input | None = None

    @property
    def device(self) -> torch.device:
        return self.pairs.source.device


@dataclass(frozen=True)
class WgradOperands(Generic[Input]):
    """The operands of a weight gradient's GEMM, with the routing weights in one of them."""

    d_outputs: Input
    inputs: Input
    groups: Groups


@dataclass(frozen=True)
class ChunkGradients(Generic[Rows, Input]):
    """What the dgrads leave of one chunk for the weights' gradients, and its share of the other parameters'.

    d_down_term, d_up_term: the gradients of the adapter's A and B, if it has one.
    """

    up_wgrad: WgradInputs[Rows, Input]
    down_wgrad: WgradInputs[Rows, Input]
    d_up_bias: Tensor | None
    d_down_bias: Tensor | None
    d_down_term: tuple[Tensor | None, Tensor | None] = None, None
    d_up_term: tuple[Tensor | None, Tensor | None] = None, None
