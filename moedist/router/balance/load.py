"""`Load`: the counts of a layer whose router is not ours, and so has no `Balancer`."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.router.balance.counts import group_named, tally, tally_op
from moedist.router.balance.ops import CountLate
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.recomputation import recomputing

_LIVE: "weakref.WeakSet[Load]" = weakref.WeakSet()


class Load:
    """Counts one layer's tokens per expert. It has a `Balancer`'s `counts`, `loss_sums` and group, but no losses.

    It is not a module, so that converting a model adds none to it. `to` therefore does not move it. Instead it keeps
    counts on each device where the layer runs, which `follow` brings together.
    """

    def __init__(self, num_experts: int):
        self.num_experts = num_experts
        self.group_name: str | None = None
        self._sums: dict[str, tuple[Tensor, Tensor]] = {}
        self.counts, self.loss_sums = self._on("cpu")
        _LIVE.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"counts": sum(counts.cpu() for counts, _ in self._sums.values()), "group_name": self.group_name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Load.__init__(self, state["counts"].shape[1])
        self.group_name = state["group_name"]
        if not state["counts"].is_meta:
            self.counts.copy_(state["counts"])

    @property
    def group(self) -> dist.ProcessGroup | None:
        return group_named(self.group_name)

    def _on(self, device: str) -> tuple[Tensor, Tensor]:
        if device not in self._sums:
            with compat.without_modes(), torch.inference_mode(False):
                counts = torch.zeros(3, self.num_experts, dtype=torch.int64, device=device)
                self._sums[device] = counts, counts.new_zeros(1, dtype=torch.float64)
        return self._sums[device]

    def follow(self, device: torch.device) -> None:
        """Have all that was counted in `counts`, on this device unless it is the meta device."""
        if device.type == "meta":
            return
        self.counts, self.loss_sums = self._on(str(device))
        for counts, _ in self._sums.values():
            if counts is not self.counts:
                self.counts += counts.to(device, non_blocking=device.type != "cpu")
                counts.zero_()

    def clear(self, row: int) -> None:
        """Set one row of the counts to zero, on every device."""
        for counts, _ in self._sums.values():
            counts[row].zero_()

    def count(self, x: Tensor, routing: Routing) -> tuple[Tensor, Routing]:
        """Count a training forward once, as `Balancer.forward` does. The experts must take what this returns."""
        compiling, device, weights = torch.compiler.is_dynamo_compiling(), str(x.device), routing.weights
        if x.is_meta or (not compiling and compat.tracing()):
            return x, routing
        if compiling:
            from moedist.runtime.graph_entry import while_tracing

            while_tracing(_prepare_all, device)
        counted = *self._on(device), routing.bitmap, None, None
        late = compiling or recomputing()
        if late and weights.requires_grad:
            routing = Routing(routing.bitmap, CountLate.apply(weights, *counted), routing.num_experts)
        elif late and x.requires_grad:
            x = CountLate.apply(x, *counted)
        else:
            (tally_op if compiling else tally)(*counted, False)
        return x, routing


def _prepare_all(device: str) -> None:
    """Make every layer's counts on this device, since a graph cannot make the tensors that its backward adds to.

    Making them for all layers at once lets the layers share one graph.
    """
    for load in list(_LIVE):
        load._on(device)
