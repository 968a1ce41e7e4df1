"""`ExchangePlan`: who sends how many rows to whom, from the bitmap alone."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from moedist.comm.wire import all_to_all
from moedist.router.order import Order, count_pairs, order_pairs
from moedist.router.routing import Routing


@dataclass(frozen=True)
class ExchangePlan:
    """One forward's exchange, which its backward uses again.

    experts: those of this rank.
    pairs: room for the (row, expert) pairs that they get. Exact with several ranks, and T·k with one.
    group: None on one rank, where nothing is sent and the fields below are empty.
    order: this rank's tokens, once for each rank that holds any of their experts.
    send, receive: rows to and from each rank.
    """

    experts: range
    pairs: int
    group: dist.ProcessGroup | None = None
    order: Order | None = None
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.send) or 1


def plan_exchange(routing: Routing, group: dist.ProcessGroup | None) -> ExchangePlan:
    """With several ranks this is a collective, and the layer's only wait for the device."""
    tokens, top_k = routing.weights.shape
    if group is None or group.size() == 1:
        return ExchangePlan(range(routing.num_experts), tokens * top_k)
    ranks = group.size()
    span = routing.num_experts // ranks
    order = order_pairs(routing, range(ranks), tokens * min(top_k, ranks), span)
    rows = order.ends.diff(prepend=order.ends.new_zeros(1))
    outgoing = torch.stack([rows.long(), count_pairs(routing).view(ranks, span).sum(1)], 1)
    incoming = all_to_all(outgoing, [1] * ranks, [1] * ranks, group)
    send, _, receive, pairs = torch.cat([outgoing, incoming], 1).T.tolist()
    first = group.rank() * span
    return ExchangePlan(range(first, first + span), sum(pairs), group, order, tuple(send), tuple(receive))
