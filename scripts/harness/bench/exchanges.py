"""The exchanges that are timed, each for one routing over all ranks."""

from dataclasses import replace
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.all_to_all import Plan
from moedist.comm.plan import Sharding
from moedist.comm.rows import pack_results, pack_tokens, sum_returns
from moedist.comm.wire import Transfer
from moedist.config import ExchangeConfig
from moedist.experts.backends.choice import choose_backend
from moedist.recipe import Recipe
from moedist.router import Routing, bitmap_to_indices


class Exchange(Protocol):
    def dispatch(self, x: Tensor) -> None:
        """Send x as tokens, and again as their gradients."""

    def combine(self, rows: Tensor) -> Tensor:
        """Return `rows` as outputs, and again as input gradients. Gives each token's sum."""

    def results(self) -> tuple[Tensor, Tensor]:
        """Random bf16 rows for `combine`, and their exact sums."""


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


class CopyPerExpert:
    """The baseline: a bf16 row per token and expert. It is spared the sort by expert that its receiver would need."""

    def __init__(self, routing: Routing, hidden: int):
        self.index = bitmap_to_indices(routing.bitmap, routing.weights.shape[1]).long()
        self.experts, self.hidden = routing.num_experts, hidden
        self._plan()

    def _plan(self) -> None:
        flat, ones = self.index.flatten(), [1] * dist.get_world_size()
        self.order = flat.argsort()
        self.position = torch.empty_like(flat).scatter_(0, self.order, torch.arange(len(flat), device=flat.device))
        counts = flat.new_zeros(self.experts).scatter_add_(0, flat, torch.ones_like(flat)).view(len(ones), -1)
        self.send, self.receive = torch.stack([counts, Transfer(counts, ones, ones, _world()).wait()]).sum(2).tolist()

    def dispatch(self, x: Tensor) -> None:
        self._plan()
        for _ in range(2):
            Transfer(x.index_select(0, self.order // self.index.shape[1]), self.send, self.receive, _world()).wait()

    def _sum(self, rows: Tensor) -> Tensor:
        returned = Transfer(rows, self.receive, self.send, _world()).wait()
        return returned.index_select(0, self.position).unflatten(0, self.index.shape).sum(1)

    def combine(self, rows: Tensor) -> Tensor:
        self._sum(rows)
        return self._sum(rows)

    def results(self) -> tuple[Tensor, Tensor]:
        rows = torch.randn(sum(self.receive), self.hidden, device=self.index.device, dtype=torch.bfloat16)
        return rows, self._sum(rows.float())


class CopyPerRank:
    """The layer's own exchange: one row per token and rank, in the recipe's format."""

    def __init__(self, routing: Routing, hidden: int, recipe: str, return_bits: int = 16):
        self.routing, self.hidden, self.options = routing, hidden, ExchangeConfig(return_bits=return_bits)
        self.backend = choose_backend(Recipe(name=recipe), "swiglu", routing.device, torch.bfloat16)
        self._plan()
        rows, top_k = sum(self.exchange.chunks[0].receive), routing.weights.shape[1]
        self.pairs = torch.full((rows, top_k), -1, dtype=torch.int32, device=routing.device)
        self.pairs[:, 0] = torch.arange(rows)  # each received row stands for one pair

    def _plan(self) -> None:
        plan = Plan(self.routing, _world(), self.options, {}, backward=True)
        self.position, self.exchange = plan.position, plan.wait()

    def dispatch(self, x: Tensor) -> None:
        self._plan()
        exchange, backward = self.exchange, self.backend.for_backward
        forward = self.backend.token_form(False), self.routing, None
        for form, routing, seed in (forward, (backward.token_form(True), None, backward.token_seed(x.device, True))):
            exchange.dispatch(pack_tokens(exchange.sharding, self.position, x, form, routing, seed))[0].wait()

    def _sum(self, sharding: Sharding, rows: Tensor, d_weights: Tensor | None = None) -> Tensor:
        returned = self.exchange.combine(self.exchange.chunks[0], pack_results(sharding, rows, d_weights, self.pairs))
        return sum_returns(sharding, self.position, [returned.wait()], rows.dtype).values

    def combine(self, rows: Tensor) -> Tensor:
        self._sum(self.exchange.sharding, rows, rows.new_zeros(len(rows), dtype=torch.float32))
        return self._sum(self.exchange.sharding, rows)

    def results(self) -> tuple[Tensor, Tensor]:
        rows = torch.randn(len(self.pairs), self.hidden, device=self.routing.device, dtype=torch.bfloat16)
        return rows, self._sum(replace(self.exchange.sharding, options=ExchangeConfig()), rows.float())


def exchanges(routing: Routing, hidden: int) -> dict[str, Exchange]:
    """Build the exchanges to time, by name. The first is the baseline."""
    return {
        "a bf16 copy per expert": CopyPerExpert(routing, hidden),
        **{name: CopyPerRank(routing, hidden, name) for name in ("bf16", "fp8", "nvfp4_fp8grad", "nvfp4")},
        "nvfp4, return_bits=8": CopyPerRank(routing, hidden, "nvfp4", 8),
    }
