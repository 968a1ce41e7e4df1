"""`ExchangePlan`: who sends how many rows to whom, from the bitmap alone."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from moedist.checks import FLOAT_DTYPES
from moedist.comm.wire import all_to_all
from moedist.recipe import NAMES
from moedist.router.order import Order, count_pairs, order_pairs
from moedist.router.routing import Routing


@dataclass(frozen=True)
class ExchangePlan:
    """One forward's exchange, which its backward uses again.

    experts: those of this rank.
    pairs: room for the (row, expert) pairs that they get. Exact with several ranks, and T·k with one.
    backward: whether any rank needs a gradient, in which case all must take part.
    group: None on one rank, where nothing is sent and the fields below are empty.
    order: this rank's tokens, once for each rank that holds any of their experts.
    send, receive: rows to and from each rank.
    """

    experts: range
    pairs: int
    backward: bool
    group: dist.ProcessGroup | None = None
    order: Order | None = None
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.send) or 1


def plan_exchange(
    routing: Routing, group: dist.ProcessGroup | None, recipe: str, dtype: torch.dtype, backward: bool
) -> ExchangePlan:
    """With several ranks this is a collective, and the layer's only wait for the device.

    `dtype` is that of the rows that will be returned, and `backward` whether this rank needs any gradient.
    """
    tokens, top_k = routing.weights.shape
    if group is None or group.size() == 1:
        return ExchangePlan(range(routing.num_experts), tokens * top_k, backward)
    ranks = group.size()
    span = routing.num_experts // ranks
    order = order_pairs(routing, range(ranks), tokens * min(top_k, ranks), span)
    rows = order.ends.diff(prepend=order.ends.new_zeros(1))
    pairs = count_pairs(routing).view(ranks, span).sum(1, dtype=torch.int32)
    facts = (torch.full_like(rows, fact) for fact in (top_k, NAMES.index(recipe), FLOAT_DTYPES.index(dtype), backward))
    incoming = all_to_all(torch.stack([rows, pairs, *facts], 1), [1] * ranks, [1] * ranks, group)
    send, receive, pair_counts, top_ks, recipes, dtypes, backwards = torch.cat([rows[None], incoming.T]).tolist()
    _check_agreement("the routing's k", top_ks)
    _check_agreement("the recipe", [NAMES[number] for number in recipes])
    _check_agreement("the activations' dtype", [FLOAT_DTYPES[number] for number in dtypes])
    experts = range(group.rank() * span, (group.rank() + 1) * span)
    return ExchangePlan(experts, sum(pair_counts), any(backwards), group, order, tuple(send), tuple(receive))


def _check_agreement(name: str, by_rank: list[object]) -> None:
    """Rows of different widths would be misread, so every rank raises before any is sent."""
    if len(set(by_rank)) > 1:
        raise ValueError(f"{name} is {by_rank} by rank; it must be the same on all ranks, even one with no tokens")
