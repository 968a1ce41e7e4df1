"""Dispatch, which takes each token's row to its experts' ranks, and combine, which sums what comes back.

Each starts its transfers and returns, so that the caller can launch other work before it waits for them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moedist.comm.permute import gather_pairs, sum_pairs
from moedist.comm.plan import Chunk, ExchangePlan
from moedist.comm.rows import Rows, fields_of, rows_from
from moedist.comm.wire import Transfer, pack_rows, unpack_rows
from moedist.labels import traced_as
from moedist.quant.encode import encode
from moedist.quant.encoded import Outputs
from moedist.router.routing import Routing

# Each chunk's received rows, with their routing. Taking the next one waits for it.
Arrivals = Iterator[tuple[Any, Routing]]


def dispatch(plan: ExchangePlan, tokens: Rows, *extras: Tensor) -> Iterator[tuple[Rows, list[Tensor]]]:
    """Send one row per (token, rank), which holds the token and its row of each of `extras`.

    Quantized tokens have plain scales and an outer scale per row. What arrives are views of the received bytes.
    """
    if plan.group is None:
        return iter([(tokens, list(extras))])
    fields: list[Tensor] = [*fields_of(tokens), *extras]
    packed, own = pack_rows(fields), len(fields) - len(extras)
    transfers = [_send(packed[chunk.tokens], chunk, plan) for chunk in plan.chunks]
    arrivals = (unpack_rows(transfer.wait(), fields) for transfer in transfers)
    return ((rows_from(got[:own], tokens), got[own:]) for got in arrivals)


def dispatch_routed(plan: ExchangePlan, tokens: Rows, routing: Routing) -> Arrivals:
    arrivals = dispatch(plan, tokens, routing.bitmap.contiguous(), routing.weights.contiguous())
    return ((rows, Routing(bitmap, weights, routing.num_experts)) for rows, (bitmap, weights) in arrivals)


@traced_as("dispatch")
def _send(rows: Tensor, chunk: Chunk, plan: ExchangePlan) -> Transfer:
    assert chunk.order is not None and plan.group is not None
    return Transfer(gather_pairs(rows, chunk.order.source[: sum(chunk.send)]), chunk.send, chunk.receive, plan.group)


class Combine:
    """Returns each received row's results to its token, and sums them there in rank order. `dtype` is the sum's."""

    def __init__(self, plan: ExchangePlan, dtype: torch.dtype):
        self._plan, self._dtype = plan, dtype
        self._transfers: list[Transfer] = []
        self._fields: list[Tensor] = []

    @traced_as("combine")
    def send(self, values: Tensor, *extras: Tensor) -> None:
        """The next chunk's results [R, ·]. `extras` travel as they are, even if the plan returns 8 bits."""
        plan = self._plan
        if plan.group is None:
            self._fields = [values.to(self._dtype), *extras]
            return
        chunk, fields = plan.chunks[len(self._transfers)], [values, *extras]
        if plan.return_bits == 8:
            codes, _, scales = fields_of(encode(values, Outputs("plain", None, "e4m3")).packed)
            fields = [codes, *extras, scales]
        self._transfers.append(Transfer(pack_rows(fields), chunk.receive, chunk.send, plan.group))
        self._fields = [field.new_empty(0, *field.shape[1:]) for field in fields]

    def wait(self) -> list[Tensor]:
        """The sums of the values and of each extra, [T, ·]."""
        if self._plan.group is None:
            return self._fields
        sums = [self._sum(*both) for both in zip(self._transfers, self._plan.chunks, strict=True)]
        return sums[0] if len(sums) == 1 else [torch.cat(parts) for parts in zip(*sums, strict=True)]

    def _sum(self, transfer: Transfer, chunk: Chunk) -> list[Tensor]:
        assert chunk.order is not None
        values, *extras = unpack_rows(transfer.wait(), self._fields)
        position, scales = chunk.order.position, extras.pop() if self._plan.return_bits == 8 else None
        total = sum_pairs(values, position, self._dtype, scales)
        return [total, *(sum_pairs(extra, position, extra.dtype) for extra in extras)]
