"""`AllToAll`: the transport between ranks, which sends one row per token and rank by `all_to_all_single`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.agreement import Terms
from moedist.comm.plan import Chunk, plan_chunks
from moedist.comm.transport import Arrival, Combine, Transport
from moedist.comm.wire import Rows, Transfer, fields_of, pack_rows, rows_from, unpack_rows
from moedist.config import ExchangeConfig
from moedist.gemm.permute import permute, unpermute
from moedist.quant.formats import E4M3
from moedist.quant.outputs import Outputs
from moedist.quant.rows import quantize_rows
from moedist.router.routing import Routing
from moedist.runtime.profiling import profile_range


@dataclass(frozen=True)
class AllToAll(Transport):
    """The transport for experts that are sharded over `group`. With `return_bits` 8, results come back in e4m3."""

    group: dist.ProcessGroup
    chunks: tuple[Chunk, ...]
    return_bits: int
    communicates: ClassVar[bool] = True

    @classmethod
    def planned(
        cls, routing: Routing, group: dist.ProcessGroup, options: ExchangeConfig, terms: Terms, backward: bool
    ) -> Self:
        """Plan the exchange for `routing`. All ranks of `group` must call it; the arguments are `plan_chunks`'s."""
        chunks, backward = plan_chunks(routing, group, options, terms, backward)
        span = routing.num_experts // group.size()
        experts = range(group.rank() * span, (group.rank() + 1) * span)
        return cls(experts, backward, group, chunks, options.return_bits)

    def dispatch(self, tokens: Rows, routing: Routing) -> Iterator[Arrival[Rows]]:
        received = self._exchange(tokens, routing.bitmap.contiguous(), routing.weights.contiguous())
        experts, several = routing.num_experts, len(self.chunks) > 1
        return (
            Arrival(rows, Routing(bitmap, weights, experts), chunk.pairs, chunk.receive if several else None)
            for chunk, (rows, (bitmap, weights)) in zip(self.chunks, received, strict=True)
        )

    def dispatch_gradients(self, gradients: Rows) -> Iterator[Rows]:
        return (rows for rows, _ in self._exchange(gradients))

    def combine(self, dtype: torch.dtype) -> Combine:
        return _Returns(self, dtype)

    def _exchange(self, tokens: Rows, *extras: Tensor) -> Iterator[tuple[Rows, list[Tensor]]]:
        """Send each token with its row of each of `extras`. What arrives are views of the received bytes."""
        fields = [*fields_of(tokens), *extras]
        packed, own = pack_rows(fields), len(fields) - len(extras)
        transfers = [self._send(packed[chunk.tokens], chunk) for chunk in self.chunks]
        received = (unpack_rows(transfer.wait(), fields) for transfer in transfers)
        return ((rows_from(got[:own], tokens), got[own:]) for got in received)

    @profile_range("dispatch")
    def _send(self, rows: Tensor, chunk: Chunk) -> Transfer:
        return Transfer(permute(rows, chunk.order.source[: sum(chunk.send)]), chunk.send, chunk.receive, self.group)


class _Returns(Combine):
    """The combine over all-to-all. Each token's rows are summed in the order of the ranks that they come from."""

    def __init__(self, transport: AllToAll, dtype: torch.dtype):
        self._transport, self._dtype = transport, dtype
        self._transfers: list[Transfer] = []
        self._fields: list[Tensor] = []  # empty tensors whose dtypes and shapes say how to unpack what comes back

    def unpermute(self, results: Tensor, position: Tensor) -> Tensor:
        return unpermute(results, position, results.dtype)

    @profile_range("combine")
    def send(self, rows: Tensor, *extras: Tensor) -> None:
        chunk, fields = self._transport.chunks[len(self._transfers)], [rows, *extras]
        if self._transport.return_bits == 8:
            codes, _, scales = fields_of(quantize_rows(rows, Outputs("plain", None, E4M3)).packed)
            fields = [codes, *extras, scales]
        self._transfers.append(Transfer(pack_rows(fields), chunk.receive, chunk.send, self._transport.group))
        self._fields = [field.new_empty(0, *field.shape[1:]) for field in fields]

    def wait(self) -> list[Tensor]:
        sums = [self._sum(*both) for both in zip(self._transfers, self._transport.chunks, strict=True)]
        return sums[0] if len(sums) == 1 else [torch.cat(parts) for parts in zip(*sums, strict=True)]

    def _sum(self, transfer: Transfer, chunk: Chunk) -> list[Tensor]:
        rows, *extras = unpack_rows(transfer.wait(), self._fields)
        position, scales = chunk.order.position, extras.pop() if self._transport.return_bits == 8 else None
        total = unpermute(rows, position, self._dtype, scales)
        return [total, *(unpermute(extra, position, extra.dtype) for extra in extras)]
