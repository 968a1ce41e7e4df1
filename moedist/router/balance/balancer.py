"""`Balancer`: one gate's capacity, losses and running sums."""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moedist.config import MoEConfig
from moedist.router.balance.counts import group_named, tally, tally_op
from moedist.router.balance.ops import CountLate, JoinLosses, losses_and_slopes, scaled, within_capacity
from moedist.router.routing import Routing
from moedist.runtime.pipelines import check_within_stage, notice_stage
from moedist.runtime.recomputation import recomputing
from moedist.runtime.token_split import TokenSplit


class Balancer(nn.Module):
    """One gate's load balancing. Its tensors are not buffers, so DDP does not broadcast them, nor `to` cast them.

    counts: int64 [3, E], each expert's tokens since the last bias update and since the last report, and its drops.
    loss_sums: float64, the sum of each loss that is on, and then the number of forwards in those sums.
    scale: what the caller multiplies the loss by.
    group_name: the ranks to balance over, or None for all. A name can be copied and pickled, as a group cannot.
    factor: a further factor on the losses' gradient, which undoes what a `gradient_divisor` does to their mean.
    split: set while the gate routes this rank's part of a DTensor. The capacity and the losses are the whole batch's.
    """

    factor = 1.0
    split: TokenSplit | None = None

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
        return group_named(self.group_name)

    def forward(self, chosen: Routing, logits: Tensor, mask: Tensor | None, shape: torch.Size, plain: bool) -> Routing:
        """Drop the tokens of `chosen` that exceed the capacity, count the forward, and attach the losses' gradient.

        `shape` is that of the tokens, [..., L], and `plain` says that `chosen` holds the largest logits.
        """
        balance = self.config.balance
        factor, compiling = balance.capacity_factor, torch.compiler.is_compiling()
        routing = chosen if factor is None else within_capacity(chosen, factor, mask, self.split)
        if not torch.is_grad_enabled():
            return routing
        self.follow(logits.device)  # FSDP and assigned state dicts move parameters without `_apply`
        weights, losses = routing.weights, None
        if balance.aux_loss or balance.sequence_aux_loss or balance.global_aux_loss or balance.z_loss:
            weights, losses = self._with_losses(weights, logits, chosen.bitmap if plain else None, mask, shape)
        if self.training:
            # Under activation checkpointing a forward runs twice and must count once: the second time if the
            # checkpoint is reentrant, and otherwise the first. That is the run that gets a backward, so a recomputation
            # counts in its backward. So does compiled code, which cannot know which run it is.
            counted = self.counts, self.loss_sums, chosen.bitmap, None if factor is None else routing.bitmap, losses
            if weights.requires_grad and (compiling or recomputing()):
                weights = CountLate.apply(weights, *counted)
            else:
                (tally_op if compiling else tally)(*counted, False)
        return routing if weights is routing.weights else Routing(routing.bitmap, weights, routing.num_experts)

    def _with_losses(
        self, weights: Tensor, logits: Tensor, largest: Tensor | None, mask: Tensor | None, shape: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """The routing weights, whose backward now starts that of the losses too, and the losses' values."""
        config, group = self.config, None
        if (split := self.split) is not None:
            logits, largest, shape = split.whole(logits), None, split.shape
            mask = None if mask is None else split.whole(mask)
        balance, function, length = config.balance, config.router.score_function, math.prod(shape[-1:])
        if balance.global_aux_loss:
            if not torch.compiler.is_compiling() and notice_stage():
                check_within_stage(self.group, [self], nn.Module.modules)
            group = self.group_name or (None if self.group is None else self.group.group_name)
        if group is not None and torch.compiler.is_dynamo_compiling():
            from moedist.runtime.graph_entry import joins_checkpoint

            joins_checkpoint("a global_aux_loss")
        losses, *slopes = losses_and_slopes(
            logits.detach(), largest, mask, config.top_k, math.prod(shape[:-1]), length, group,
            balance.aux_loss, balance.sequence_aux_loss, balance.global_aux_loss, balance.z_loss, function,
        )  # fmt: skip
        if logits.requires_grad:
            z = "z_loss" in balance.losses  # a comparison could give the compiler a symbol
            slopes = scaled(slopes, self.factor)
            weights = JoinLosses.apply(weights, logits, mask, self.scale, length, function, z, slopes)
        return weights, losses
