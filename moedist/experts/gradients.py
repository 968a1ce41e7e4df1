"""The gradients of the experts' own parameters, from what the backward left of each chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moedist.comm.plan import ExchangePlan
from moedist.experts.bias import bias_backward
from moedist.experts.chunks import Joiner
from moedist.experts.flows.base import Flow, Pairs
from moedist.labels import traced_as
from moedist.router.routing import Routing


@dataclass
class Piece:
    """One chunk: x and dy as they arrived, dy as an operand, and the fields of `Hidden`. None frees a field."""

    routing: Routing | None
    pairs: Pairs
    tokens: Any
    d_tokens: Any
    d_out: Any
    h: Any
    dz: Any
    dz_operand: Any
    dz_factor: Tensor | None
    d_weights: Tensor


def bias_gradients(
    flow: Flow, pieces: Sequence[Piece], down_bias: Tensor | None, up: torch.dtype | None, mean: float
) -> tuple[Tensor | None, Tensor | None]:
    """Of the up bias if its dtype is given, and of the down bias, which even when frozen adds to `d_weights`."""
    ups, downs = [], []
    for piece in pieces:
        groups, weights = piece.pairs.groups, piece.pairs.weights
        if down_bias is not None:
            downs.append(bias_backward(flow.decoded(piece.d_out), groups, weights, mean, down_bias, piece.d_weights))
        if up is not None:
            ups.append(bias_backward(flow.decoded(piece.dz_operand), groups, piece.dz_factor, mean, None, None))
    return _total(ups, up), _total(downs, None if down_bias is None else down_bias.dtype)


def _total(parts: Sequence[Tensor], dtype: torch.dtype | None) -> Tensor | None:
    return sum(parts[1:], parts[0]).to(dtype) if parts else None


@traced_as("weight gradients")
def weight_gradients(
    flow: Flow, pieces: list[Piece], plan: ExchangePlan, up: torch.dtype | None, down: torch.dtype | None, mean: float
) -> tuple[Tensor | None, Tensor | None]:
    """Of each matrix whose dtype is given, in one GEMM over all chunks. It empties `pieces`."""
    if up is None and down is None:
        return None, None
    piece, d_up, d_down = pieces[0] if len(pieces) == 1 else _joined(pieces, plan), None, None
    pieces.clear()
    pairs, piece.dz_operand = piece.pairs, None
    if down is not None:
        piece.d_out, piece.h = flow.outer_sides(piece.d_tokens, piece.h, pairs, True, piece.d_out)
        d_down = flow.sum_outer(piece.d_out, piece.h, pairs.groups, down, mean)
    piece.d_tokens = piece.d_out = piece.h = None
    if up is not None:
        x, piece.dz = flow.outer_sides(piece.tokens, piece.dz, pairs, False)
        d_up = flow.sum_outer(piece.dz, x, pairs.groups, up, mean)
    return d_up, d_down


def _joined(pieces: Sequence[Piece], plan: ExchangePlan) -> Piece:
    """What one chunk would have left. Sums over each chunk would round differently, and write dW once for each."""
    for piece in pieces:
        piece.d_out = None
    join = Joiner(plan, [piece.routing for piece in pieces if piece.routing], [piece.pairs for piece in pieces])
    tokens, d_tokens = (join.rows([getattr(piece, name) for piece in pieces]) for name in ("tokens", "d_tokens"))
    h, dz = (join.pair_rows([getattr(piece, name) for piece in pieces]) for name in ("h", "dz"))
    return Piece(None, join.pairs, tokens, d_tokens, None, h, dz, None, None, pieces[0].d_weights)
