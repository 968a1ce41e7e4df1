"""The exchange between ranks, which sends one row per token and rank.

A transfer is started by one call and waited for by a later one, so that other work can be launched in between.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm import header
from moedist.comm.budgets import checked_demand, within_budgets
from moedist.comm.layout import Packed
from moedist.comm.plan import Sharding, plan_rows
from moedist.comm.whereabouts import Whereabouts, check_forward, in_one_backward, returned
from moedist.comm.wire import Transfer
from moedist.config import ExchangeConfig
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.profiling import profile_range
from moedist.runtime.sizes import cdiv
from moedist.runtime.stage import define_op, stage

OWN_TERMS = (
    "num_experts", "the routing's k", "exchange", "torch.is_grad_enabled()", "whether a gradient is needed",
    "whether the enclosing checkpoint is compiled",
)  # fmt: skip


class Chunk(NamedTuple):
    """How many rows of one chunk go to each rank and come from it, and the room for the pairs of those that come."""

    send: list[int]
    receive: list[int]
    pairs: int


class Arriving:
    """Rows that are on their way to this rank."""

    def __init__(self, rows: Packed, send: list[int], receive: list[int], group: dist.ProcessGroup):
        length = rows.data.shape[1]
        self._transfer = Transfer(rows.data.as_strided((sum(send), length), (length, 1)), send, receive, group)
        self._layout = rows.layout

    def wait(self) -> Packed:
        return Packed(self._transfer.wait(), self._layout)


class AllToAll(NamedTuple):
    """The exchange of one forward, which its backward uses again. It holds no tensors.

    backward: whether any rank needs a gradient, in which case all must take part.
    """

    group: dist.ProcessGroup
    sharding: Sharding
    chunks: list[Chunk]
    backward: bool

    @profile_range("plan")
    def start_backward(self, position: Tensor, headers: Tensor, *after: Tensor) -> Tensor:
        """Check that all ranks are in the backward of the `Plan` with this position and these headers.

        Pack the rows by the result, which is `position`, so that none is sent otherwise. The host does not wait.
        In a graph, the check comes `after` the incoming gradient and what the forward has saved.
        """
        return in_one_backward(position, _swap(returned(headers, after), self.group), self.sharding.room is not None)

    @profile_range("dispatch")
    def dispatch(self, chunks: list[Packed]) -> list[Arriving]:
        """Start sending what `pack_tokens` has made."""
        both = zip(chunks, self.chunks, strict=True)
        return [Arriving(rows, chunk.send, chunk.receive, self.group) for rows, chunk in both]

    @profile_range("combine")
    def combine(self, chunk: Chunk, rows: Packed) -> Arriving:
        """Start returning what `pack_results` has made of one chunk."""
        return Arriving(rows, chunk.receive, chunk.send, self.group)


class Plan:
    """The start of an exchange. All ranks of `group` must make one, and they check that they agree on `terms`.

    layer: the number by which the ranks know the layer, as `Whereabouts` takes it.
    position: where each token's rows lie in their chunks, as `plan_rows` gives it.
    headers: those that this rank has received.
    checkpointed: whether the call is inside a checkpoint that is inside the compiled graph.
    """

    @profile_range("plan")
    def __init__(
        self, routing: Routing, group: dist.ProcessGroup, options: ExchangeConfig, terms: dict[str, Any],
        backward: bool, layer: int | Tensor = 0, checkpointed: bool = False,
    ):  # fmt: skip
        self.sharding = sharding = _sharding(routing.num_experts, group.rank(), group.size(), options)
        budgets, top_k = options.max_rows is not None, int(routing.weights.shape[1])
        keeps = checkpointed and backward and compat.tracing()
        # With budgets the host cannot learn what its peers need, so that is among the terms.
        needs = (backward, keeps) if budgets else (None, None)
        own = routing.num_experts, top_k, options, torch.is_grad_enabled(), *needs
        self._terms = header.terms_text((*terms, *OWN_TERMS), (*terms.values(), *own))
        self._group, self._backward, self._copied = group, backward, None
        need = header.NEEDS if backward else header.REFUSES if compat.tracing() else header.SERVES
        self.where = Whereabouts(layer, group.group_name, budgets)
        blank = self.where.header(self._terms, header.KEEPS if keeps else need, routing.bitmap)
        self.position, sent = _plan(routing, sharding, blank)
        self.headers = _swap(sent, group)
        self._tables = sent, self.headers
        if options.max_rows is not None and options.max_pairs is not None:
            demands = _swap(checked_demand(self.headers, self._terms), group)
            self.position = within_budgets(self.position, demands, options.max_rows, options.max_pairs, options.chunks)
        elif sent.is_cuda and not compat.tracing():
            with compat.without_dispatch_modes():  # a policy that saved the copies would read them before the event
                self._tables = sent.to("cpu", non_blocking=True), self.headers.to("cpu", non_blocking=True)
            self._copied = torch.accelerator.current_stream(sent.get_device()).record_event()

    @profile_range("counts")
    def wait(self) -> AllToAll:
        """Without budgets this is the layer's only wait for the device. It does not wait for later launches."""
        options, ranks, room = self.sharding.options, self.sharding.ranks, self.sharding.room
        if room is not None and options.max_pairs is not None:
            chunks = [Chunk([room] * ranks, [room] * ranks, cdiv(options.max_pairs, options.chunks))] * options.chunks
            return AllToAll(self._group, self.sharding, chunks, self._backward)
        if compat.tracing():
            table = _read_op(*self._tables, self._terms, options.chunks)
            counts, backward = compat.sizes_in(table), self._backward
        else:
            if self._copied is not None:
                self._copied.synchronize()
            counts, backward = _read(*self._tables, self._terms, options.chunks)
            self.where.remember(self._tables[1])
        chunks = [Chunk(row[:ranks], row[ranks:-1], row[-1]) for row in counts]
        return AllToAll(self._group, self.sharding, chunks, backward)


_plan = stage("plan")(plan_rows)


def _swap(table: Tensor, group: dist.ProcessGroup) -> Tensor:
    ones = [1] * group.size()
    return Transfer(table, ones, ones, group).wait()


@functools.cache
def _sharding(num_experts: int, rank: int, ranks: int, options: ExchangeConfig) -> Sharding:
    span = num_experts // ranks
    return Sharding(range(rank * span, (rank + 1) * span), ranks, options)


def _read(sent: Tensor, got: Tensor, terms: str, chunks: int) -> tuple[list[list[int]], bool]:
    check_forward(got.numpy())
    return header.read_headers(sent, got, terms, chunks)


def _read_counts(sent: Tensor, got: Tensor, terms: str, chunks: int) -> Tensor:
    return torch.tensor(_read(sent.cpu(), got.cpu(), terms, chunks)[0], device="cpu")


def _empty_counts(sent: Tensor, got: Tensor, terms: str, chunks: int) -> Tensor:
    return sent.new_empty(chunks, 2 * sent.shape[0] + 1, dtype=torch.int64, device="cpu")


_read_op = define_op("read_counts", _read_counts, _empty_counts, (torch.Tag.cudagraph_unsafe,))
