"""The plan of an all-to-all: who sends how many rows to whom, found from the bitmap alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.agreement import Terms, check_encoded, encode_values, flat_terms
from moedist.comm.budgets import check_budgets, padded
from moedist.comm.wire import Transfer
from moedist.config import MAX_CHUNKS, ExchangeConfig
from moedist.quant.groups import starts_of
from moedist.router.order import Order, count_pairs, order_pairs
from moedist.router.routing import Routing
from moedist.runtime.profiling import profile_range
from moedist.runtime.sizes import cdiv


@dataclass(frozen=True)
class Chunk:
    """A run of this rank's tokens, which travel together. By default one chunk holds them all.

    pairs: room for the (row, expert) pairs that this rank's experts get: their exact number, or a budget.
    order: the run's tokens, once for each rank that holds any of their experts.
    send, receive: how many rows go to each rank, and come from it.
    """

    pairs: int
    tokens: slice
    order: Order
    send: tuple[int, ...]
    receive: tuple[int, ...]


@profile_range("plan")
def plan_chunks(
    routing: Routing, group: dist.ProcessGroup, options: ExchangeConfig, terms: Terms, backward: bool
) -> tuple[tuple[Chunk, ...], bool]:
    """Plan each chunk's transfers, and find whether any rank needs a gradient. `backward` says if this one does.

    This is a collective, and without budgets it is the layer's only wait for the device. The ranks also check that
    they agree on `terms`.
    """
    own = {"num_experts": routing.num_experts, "the routing's k": routing.weights.shape[1], "exchange": vars(options)}
    terms = flat_terms({**terms, **own, "torch.is_grad_enabled()": torch.is_grad_enabled()})
    ranks, parts, tokens = group.size(), options.chunks, len(routing.bitmap)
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
    return tuple(chunks), backward


def _by_rank(routing: Routing, ranks: int) -> tuple[Order, Tensor]:
    """Order the tokens by destination rank, and count the rows and pairs that each rank gets, as [W, 2]."""
    (tokens, top_k), span = routing.weights.shape, routing.num_experts // ranks
    order = order_pairs(routing, range(ranks), tokens * min(top_k, ranks), span)
    pairs = count_pairs(routing).view(ranks, span).sum(1, dtype=torch.int32)
    return order, torch.stack([order.ends - starts_of(order.ends), pairs], 1)


class Header:
    """The counts and terms that ranks swap first: int32 [W, ·], a row per peer, as wide whatever they disagree on."""

    def __init__(self, table: Tensor):
        counts, self.backward, self.terms = table.tensor_split([2 * MAX_CHUNKS, 2 * MAX_CHUNKS + 1], 1)
        self.rows, self.pairs = counts[:, 0::2], counts[:, 1::2]


def _swap_headers(
    counts: Sequence[Tensor], backward: bool, terms: Terms, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Exchange one header with each peer. Returns the table that this rank sent, and the one that it got."""
    ranks, words = group.size(), encode_values(tuple(terms.values()), counts[0].device)
    unused = words.new_zeros(ranks, 2 * (MAX_CHUNKS - len(counts)))
    table = torch.cat([*counts, unused, words.new_full((ranks, 1), backward), words.expand(ranks, -1)], 1)
    return table, Transfer(table, [1] * ranks, [1] * ranks, group).wait()
