"""The stages of capacity.py and losses.py, and what ties them into the backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.router.balance.capacity import expert_capacity, keep_heaviest
from moedist.router.balance.counts import tally, tally_op
from moedist.router.balance.losses import LossRule, Slopes, balancing_losses, losses_backward
from moedist.router.ops import MoveWeights
from moedist.router.order import count_pairs
from moedist.router.route import DEFAULT_RULE
from moedist.router.routing import Routing
from moedist.router.topk import top_k_forward
from moedist.runtime import compat
from moedist.runtime.first_order import first_order, is_differentiated
from moedist.runtime.stage import in_graph, stage
from moedist.runtime.token_split import TokenSplit


@stage("capacity")
def drop_excess(routing: Routing, factor: float, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    routing = Routing(routing.bitmap.contiguous(), routing.weights.contiguous(), int(routing.num_experts))
    return keep_heaviest(routing, expert_capacity(routing, factor, mask))


@in_graph
def _dropped(
    bitmap: Tensor, weights: Tensor, experts: int, factor: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    arguments = Routing(bitmap, weights, experts), float(factor), mask
    if is_differentiated(weights):
        return MoveWeights.apply(weights, drop_excess, arguments)
    return drop_excess(*arguments)[:2]


def within_capacity(routing: Routing, factor: float, mask: Tensor | None, split: TokenSplit | None = None) -> Routing:
    """Let each expert keep ⌈T·k/E · factor⌉ tokens, where T counts unmasked tokens. Nothing is renormalised.

    With a `split`, each of its ranks decides for the whole batch, and keeps its part.
    """
    if split is not None:
        whole = Routing(split.whole(routing.bitmap), split.whole(routing.weights), routing.num_experts)
        kept = within_capacity(whole, factor, None if mask is None else split.whole(mask))
        return Routing(split.own(kept.bitmap), split.own(kept.weights), routing.num_experts)
    weights, bitmap = _dropped(routing.bitmap, routing.weights, routing.num_experts, float(factor), mask)
    return Routing(bitmap, weights, routing.num_experts)


def _largest(logits: Tensor, top_k: int, known: Tensor | None, mask: Tensor | None) -> Tensor:
    """The choice that the auxiliary losses count: the plain top-k of the logits, without bias, groups or replay."""
    return top_k_forward(logits, top_k, DEFAULT_RULE, None, False, mask)[0] if known is None else known


@stage("counts for the global loss")
def own_counts(logits: Tensor, top_k: int, largest: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """`_largest`, and this rank's part of the global counts, whose extra entry counts the ranks."""
    largest = _largest(logits, top_k, largest, mask)
    return largest, F.pad(count_pairs(Routing(largest, logits, logits.shape[1])), (0, 1), value=1)


@stage("balancing losses")
def losses_forward(
    logits: Tensor, rule: LossRule, sequences: int, length: int, top_k: int, largest: Tensor | None,
    mask: Tensor | None, global_counts: Tensor | None,
) -> tuple[Tensor, Slopes]:  # fmt: skip
    largest = _largest(logits, top_k, largest, mask)
    return balancing_losses(logits, rule, sequences, length, top_k, largest, mask, global_counts)


_losses_backward = stage("balancing losses' gradient")(losses_backward)


@in_graph
def losses_and_slopes(
    logits: Tensor, largest: Tensor | None, mask: Tensor | None, top_k: int, sequences: int, length: int,
    group: str | None, aux: float, sequence_aux: float, global_aux: float, z: float, function: str,
) -> list[Tensor]:  # fmt: skip
    """The losses, and then those of their `Slopes` that are tensors, with no derivative.

    `largest` is the bitmap of each token's k largest logits, if that is known. `group` names the global loss's ranks.
    """
    rule, global_counts = LossRule(float(aux), float(sequence_aux), float(global_aux), float(z), function), None
    if group is not None:
        largest, counts = own_counts(logits, top_k, largest, mask)
        global_counts = compat.summed_over(group, counts)
    losses, slopes = losses_forward(logits, rule, sequences, length, top_k, largest, mask, global_counts)
    return [losses, *(slope for slope in slopes if slope is not None)]


def scaled(slopes: list[Tensor], factor: float) -> list[Tensor]:
    """The `Slopes` of `factor` times the losses. The third needs no factor, since it is multiplied by the second."""
    return slopes if factor == 1 else [slopes[0] * factor, slopes[1] * factor, *slopes[2:]]


@in_graph
def _losses_gradient(
    logits: Tensor, mask: Tensor | None, scale: Tensor, slopes: list[Tensor], length: int, function: str, z: bool
) -> Tensor:
    return _losses_backward(logits, function, z, length, mask, Slopes(*slopes), scale)


def _passed(weights: Tensor) -> Tensor:
    """The weights as a new output. `torch.export` keeps only a forward's ops, where `detach` would cut the gate off."""
    return weights.clone() if torch.compiler.is_compiling() else weights.detach()


# The compiler reads the bytecode of these two functions. Only then does it let a tensor on `ctx` change before the
# backward, as the scale and the running sums do.


class JoinLosses(torch.autograd.Function):
    """Pass the routing weights through, and give the logits the gradient of `scale` × the losses' sum."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, logits: Tensor, mask: Tensor | None, scale: Tensor, length: int, function: str,
        z: bool, slopes: list[Tensor],
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(logits, mask, *slopes)
        ctx.scale, ctx.options = scale, (length, function, z)
        return _passed(weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], d_weights: Tensor) -> tuple[Tensor | None, ...]:
        logits, mask, *slopes = saved
        return d_weights, _losses_gradient(logits, mask, ctx.scale, slopes, *ctx.options), *[None] * 6


class CountLate(torch.autograd.Function):
    """Pass the routing weights through. The backward does the `tally` of the other arguments."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, counts: Tensor, loss_sums: Tensor, chosen: Tensor, kept: Tensor | None,
        losses: Tensor | None,
    ) -> Tensor:  # fmt: skip
        # These are not saved tensors, because only one of a checkpoint's forwards comes here.
        ctx.tallied = counts, loss_sums, chosen, kept, losses, True
        return _passed(weights)

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        (tally_op if torch.compiler.is_compiling() else tally)(*ctx.tallied)
        return d_weights, None, None, None, None, None
