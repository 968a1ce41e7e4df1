"""`Balancer`: one gate's capacity, losses and running sums."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moedist.config import MoEConfig
from moedist.router.balance.capacity import within_capacity
from moedist.router.balance.counts import tally, tally_op
from moedist.router.balance.losses import balancing_losses
from moedist.router.route import DEFAULT_RULE, top_k_of
from moedist.router.routing import Routing
from moedist.runtime import compat
from moedist.runtime.recomputation import recomputing


class _JoinBackward(torch.autograd.Function):
    """Pass the routing weights through, and start the losses' backward as if `scale` × their sum were in the loss.

    Given the running sums and the bitmaps, the backward also adds this forward to those sums.
    """

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, losses: Tensor | None, scale: Tensor, counts: Tensor | None,
        loss_sums: Tensor | None, chosen: Tensor | None, kept: Tensor | None,
    ) -> Tensor:  # fmt: skip
        # Not saved tensors: the sums and the scale may change before the backward, and only some forwards have them.
        ctx.scale, ctx.sums, ctx.bitmaps = scale, (counts, loss_sums), (chosen, kept)
        ctx.losses = None if losses is None else losses.detach()
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.sums[0] is not None:
            tally_op(*ctx.sums, *ctx.bitmaps, ctx.losses, True)
        return d_weights, None if ctx.losses is None else ctx.scale.expand_as(ctx.losses), None, None, None, None, None


class Balancer(nn.Module):
    """One gate's load balancing. Its tensors are not buffers, so DDP does not broadcast them, nor `to` cast them.

    counts, loss_sums: see counts.py.
    scale: what the caller multiplies the loss by.
    group_name: the ranks to balance over, or None for all. A name can be copied and pickled, as a group cannot.
    """

    def __init__(self, config: MoEConfig, device: torch.device):
        super().__init__()
        self.config = config
        self.counts = torch.zeros(3, config.num_experts, dtype=torch.int64, device="cpu")
        self.loss_sums = torch.zeros(len(config.balance.losses) + 1, dtype=torch.float64, device="cpu")
        self.scale = torch.ones((), dtype=torch.float32, device="cpu")
        self.group_name: str | None = None
        self.follow(device)

    def follow(self, device: torch.device) -> None:
        """Move to the gate's device. If that is the meta device, the values stay where they are."""
        if device != self.counts.device and device.type != "meta":
            self.counts, self.loss_sums, self.scale = (t.to(device) for t in (self.counts, self.loss_sums, self.scale))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.follow(fn(self.counts.new_empty(0)).device)
        return self

    @property
    def group(self) -> dist.ProcessGroup | None:
        if self.group_name is not None:
            return compat.process_group_named(self.group_name)
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None

    def forward(self, chosen: Routing, logits: Tensor, mask: Tensor | None, shape: torch.Size, plain: bool) -> Routing:
        """Drop the tokens of `chosen` that exceed the capacity, count the forward, and attach the losses' gradient.

        `shape` is that of the tokens, [..., L], and `plain` says that `chosen` holds the largest logits.
        """
        factor, compiling = self.config.balance.capacity_factor, torch.compiler.is_compiling()
        routing = chosen if factor is None else within_capacity(chosen, factor, mask)
        if not torch.is_grad_enabled():
            return routing
        self.follow(logits.device)  # FSDP and assigned state dicts move parameters without `_apply`
        losses = None
        if self.config.balance.losses:
            losses = self._losses(chosen if plain else self._largest(logits, mask), logits, mask, shape)
        # Under activation checkpointing a forward runs twice and must count once: the second time if the checkpoint is
        # reentrant, and otherwise the first. That is the run that gets a backward, so a recomputation counts `late`, in
        # its backward. So does compiled code, which cannot know which run it is.
        late = self.training and routing.weights.requires_grad and (compiling or recomputing())
        counted = self.counts, self.loss_sums, chosen.bitmap, None if factor is None else routing.bitmap
        if self.training and not late:
            (tally_op if compiling else tally)(*counted, None if losses is None else losses.detach(), False)
        if losses is None and not late:
            return routing
        with compat.without_dispatch_modes() if losses is None and not compiling else nullcontext():
            weights = _JoinBackward.apply(routing.weights, losses, self.scale, *(counted if late else (None,) * 4))
        return replace(routing, weights=weights)

    def _largest(self, logits: Tensor, mask: Tensor | None) -> Routing:
        """The choice that the auxiliary losses count: the plain top-k of the logits, without bias, groups or replay."""
        weights, bitmap = top_k_of(logits.detach(), self.config.top_k, DEFAULT_RULE)
        return Routing(bitmap, weights, self.config.num_experts).masked(mask)

    def _losses(self, largest: Routing, logits: Tensor, mask: Tensor | None, shape: torch.Size) -> Tensor:
        sequences = math.prod(shape[:-1]), math.prod(shape[-1:])
        group = self.group_name
        if group is None and self.config.balance.global_aux_loss and self.group is not None:
            group = self.group.group_name
        logits = logits if mask is None else torch.where(mask[:, None], logits, 0)
        return balancing_losses(logits, largest.bitmap, mask, sequences, self.config, group)
