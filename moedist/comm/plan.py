"""`ExchangePlan`: who sends how many rows to whom, from the bitmap alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.agreement import Terms, check_encoded, encode_values, flat_terms
from moedist.comm.budgets import check_budgets, padded
from moedist.comm.wire import Transfer
from moedist.config import MAX_CHUNKS, ExchangeConfig
from moedist.labels import traced_as
from moedist.quant.groups import starts_of
from moedist.router.order import Order, count_pairs, order_pairs
from moedist.router.routing import Routing
from moedist.sizes import cdiv


@dataclass(frozen=True)
class Chunk:
    """A run of this rank's tokens, which travel together. On one rank it is all of them, and only has `pairs`.

    pairs: room for the (row, expert) pairs that this rank's experts get: exact, a budget, or on one rank T·k.
    order: the run's tokens, once for each rank that holds any of their experts.
    send, receive: rows to and from each rank.
    """

    pairs: int
    tokens: slice | None = None
    order: Order | None = None
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()


@dataclass(frozen=True)
class ExchangePlan:
    """One forward's exchange, which its backward uses again.

    experts: those of this rank.
    backward: whether any rank needs a gradient, in which case all must take part.
    group: None on one rank, where nothing is sent.
    """

    experts: range
    backward: bool
    chunks: tuple[Chunk, ...]
    group: dist.ProcessGroup | None = None
    return_bits: int = 16

    @classmethod
    def alone(cls, num_experts: int, pairs: int, backward: bool) -> Self:
        return cls(range(num_experts), backward, (Chunk(pairs),))


def plan_exchange(
    routing: Routing, group: dist.ProcessGroup | None, options: ExchangeConfig, terms: Terms, backward: bool
) -> ExchangePlan:
    """With several ranks this is a collective, and without budgets it is the layer's only wait for the device.

    `terms` are what else the ranks must agree on, and `backward` says whether this rank needs any gradient.
    """
    if group is None or group.size() == 1:
        return ExchangePlan.alone(routing.num_experts, routing.weights.numel(), backward)
    own = {"num_experts": routing.num_experts, "the routing's k": routing.weights.shape[1], "exchange": vars(options)}
    terms = flat_terms({**terms, **own, "torch.is_grad_enabled()": torch.is_grad_enabled()})
    return _plan_together(routing, group, options, terms, backward)


@traced_as("plan")
def _plan_together(
    routing: Routing, group: dist.ProcessGroup, options: ExchangeConfig, terms: Terms, backward: bool
) -> ExchangePlan:
    ranks, parts, tokens = group.size(), options.chunks, len(routing.bitmap)
    span = routing.num_experts // ranks
    runs = [slice(tokens * part // parts, tokens * (part + 1) // parts) for part in range(parts)]
    orders, counts = zip(*(_by_rank(routing.of_tokens(run), ranks) for run in runs), strict=True)
    chunks = []
    if options.max_rows is None or options.max_pairs is None:
        sent, got = (Header(rows) for rows in torch.stack(_swap_headers(counts, backward, terms, group)).cpu())
        check_encoded(list(terms), got.terms)
        backward = bool(got.backward.any())
        for part, (run, order) in enumerate(zip(runs, orders, strict=True)):
            send, receive = (tuple(header.rows[:, part].tolist()) for header in (sent, got))
            chunks.append(Chunk(int(got.pairs[:, part].sum()), run, order, send, receive))
    else:
        terms = {**terms, "whether a gradient is needed": backward}  # the host cannot learn what its peers need
        got = Header(_swap_headers(counts, backward, terms, group)[1])
        check_encoded(list(terms), got.terms)
        check_budgets(got.rows.max(), got.pairs.sum(0, dtype=torch.int32).max(), options, group)
        rows, pairs = cdiv(options.max_rows, parts), cdiv(options.max_pairs, parts)
        for run, order in zip(runs, orders, strict=True):
            chunks.append(Chunk(pairs, run, padded(order, rows), (rows,) * ranks, (rows,) * ranks))
    experts = range(group.rank() * span, (group.rank() + 1) * span)
    return ExchangePlan(experts, backward, tuple(chunks), group, options.return_bits)


def _by_rank(routing: Routing, ranks: int) -> tuple[Order, Tensor]:
    """The tokens in the order of their ranks, and how many rows and pairs each rank gets, [W, 2]."""
    (tokens, top_k), span = routing.weights.shape, routing.num_experts // ranks
    order = order_pairs(routing, range(ranks), tokens * min(top_k, ranks), span)
    pairs = count_pairs(routing).view(ranks, span).sum(1, dtype=torch.int32)
    return order, torch.stack([order.ends - starts_of(order.ends), pairs], 1)


class Header:
    """The fields of int32 [W, ·], a row for each peer. Its width is the same whatever the ranks disagree on."""

    def __init__(self, table: Tensor):
        counts, self.backward, self.terms = table.tensor_split([2 * MAX_CHUNKS, 2 * MAX_CHUNKS + 1], 1)
        self.rows, self.pairs = counts[:, 0::2], counts[:, 1::2]


def _swap_headers(
    counts: Sequence[Tensor], backward: bool, terms: Terms, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """The tables that this rank sends and gets."""
    ranks, words = group.size(), encode_values(tuple(terms.values()), counts[0].device)
    unused = words.new_zeros(ranks, 2 * (MAX_CHUNKS - len(counts)))
    table = torch.cat([*counts, unused, words.new_full((ranks, 1), backward), words.expand(ranks, -1)], 1)
    return table, Transfer(table, [1] * ranks, [1] * ranks, group).wait()
