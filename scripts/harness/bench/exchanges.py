"""The exchanges that are timed, each for one routing over all ranks."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.comm.all_to_all import AllToAll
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
        self.plan = self._plan(self.options)

    def _plan(self, options: ExchangeConfig) -> AllToAll:
        return AllToAll.planned(self.routing, _world(), options, {}, backward=True)

    def dispatch(self, x: Tensor) -> None:
        plan = self._plan(self.options)
        list(plan.dispatch(self.backend.quantize_tokens(x, gradient=False), self.routing))
        list(plan.dispatch_gradients(self.backend.for_backward.quantize_tokens(x, gradient=True)))

    def combine(self, rows: Tensor) -> Tensor:
        _sum(self.plan, rows, rows.new_zeros(len(rows), self.routing.weights.shape[1], dtype=torch.float32))
        return _sum(self.plan, rows)

    def results(self) -> tuple[Tensor, Tensor]:
        count = sum(self.plan.chunks[0].receive)
        rows = torch.randn(count, self.hidden, device=self.routing.device, dtype=torch.bfloat16)
        return rows, _sum(self._plan(ExchangeConfig()), rows.float())


def _sum(plan: AllToAll, rows: Tensor, *extras: Tensor) -> Tensor:
    returned = plan.combine(rows.dtype)
    returned.send(rows, *extras)
    return returned.wait()[0]


def exchanges(routing: Routing, hidden: int) -> dict[str, Exchange]:
    """Build the exchanges to time, by name. The first is the baseline."""
    return {
        "a bf16 copy per expert": CopyPerExpert(routing, hidden),
        **{name: CopyPerRank(routing, hidden, name) for name in ("bf16", "nvfp4_fp8grad", "nvfp4")},
        "nvfp4, return_bits=8": CopyPerRank(routing, hidden, "nvfp4", 8),
    }
