"""The gradients of the experts' own parameters, from what the backward has left of each chunk."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moedist.comm.wire import Rows, fields_of, rows_from
from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import Input, Pairs, WgradInputs
from moedist.experts.sources import SavedWeight
from moedist.gemm.permute import permute
from moedist.quant.qtensor import QTensor
from moedist.router.routing import Routing


def weight_gradients(
    backend: Backend[Rows, Input], experts: range, mean: float,
    *matrices: tuple[SavedWeight[Rows, Input], list[WgradInputs[Rows, Input]], torch.dtype | None],
) -> list[Tensor | None]:  # fmt: skip
    """Each matrix's gradient if it has a dtype, by one GEMM over all chunks. It empties their lists, to free them."""
    gradients, joiner = list[Tensor | None](), None
    for weight, chunks, dtype in matrices:
        if dtype is None:
            chunks.clear()
            gradients.append(None)
            continue
        if len(chunks) > 1:
            chunks[:] = [replace(chunk, permuted=None) for chunk in chunks]
            joiner = joiner or _Joiner(chunks, experts)
            chunks[:] = [joiner.joined(chunks)]
        gradients.append(weight.gradient(backend, backend.wgrad_operands(chunks.pop()), dtype, mean))
    return gradients


def summed(parts: Sequence[Tensor | None], dtype: torch.dtype | None) -> Tensor | None:
    """A bias's gradient if it has a `dtype`, from each chunk's share."""
    shares = [part for part in parts if part is not None]
    return None if dtype is None else sum(shares[1:], shares[0]).to(dtype)


class _Joiner:
    """Puts the rows of several chunks in the order that they would have had in one.

    A GEMM for each chunk would round differently, and would write the gradient once for each.
    """

    def __init__(self, chunks: Sequence[WgradInputs[Rows, Input]], experts: range):
        self._arrivals = [chunk.arrival for chunk in chunks if chunk.arrival is not None]
        routings = [arrival.routing for arrival in self._arrivals]
        *starts, room = itertools.accumulate((chunk.pairs.groups.rows for chunk in chunks), initial=0)
        bitmap = self._by_sender([routing.bitmap for routing in routings])
        weights = self._by_sender([routing.weights for routing in routings])
        self._pairs = Pairs.of(Routing(bitmap, weights, routings[0].num_experts), experts, room)
        # A (row, slot) names the same pair on both sides. Slots without one go to a spare last place.
        before = self._by_sender([chunk.pairs.position + start for chunk, start in zip(chunks, starts, strict=True)])
        after = torch.where(self._pairs.position < 0, room, self._pairs.position).long()
        self._source = before.new_full((room + 1,), -1).scatter_(0, after.flatten(), before.flatten())[:room]

    def joined(self, chunks: Sequence[WgradInputs[Rows, Input]]) -> WgradInputs[Rows, Input]:
        tokens = _join_rows([chunk.tokens for chunk in chunks], self._by_sender)
        hidden = _join_rows([chunk.hidden for chunk in chunks], self._by_pair)
        if isinstance(hidden, QTensor):
            hidden = replace(hidden, groups=self._pairs.groups)
        return WgradInputs(tokens, hidden, self._pairs, None, chunks[0].down)

    def _by_sender(self, fields: Sequence[Tensor]) -> Tensor:
        """Join tensors that have a row for each received token: all of rank 0's first, and so on."""
        runs = [
            field.split(list(arrival.from_ranks or ())) for field, arrival in zip(fields, self._arrivals, strict=True)
        ]
        return torch.cat([run for of_sender in zip(*runs, strict=True) for run in of_sender])

    def _by_pair(self, fields: Sequence[Tensor]) -> Tensor:
        """Join tensors that have a row for each pair."""
        field = torch.cat(list(fields))
        if field.ndim == 1:
            return permute(field[:, None], self._source)[:, 0]
        return permute(field, self._source) if field.shape[1] else field  # 8-bit rows have no block scales


def _join_rows(parts: Sequence[Rows], join: Callable[[Sequence[Tensor]], Tensor]) -> Rows:
    return rows_from([join(fields) for fields in zip(*map(fields_of, parts), strict=True)], parts[0])
