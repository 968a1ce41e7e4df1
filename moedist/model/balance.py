"""What a training script does for load balancing: give the loss's scale, move the bias, and read the statistics."""

import contextlib
import math
import numbers
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.experts.state import state_of
from moedist.model.routers import Block, gates_and_experts, named_blocks, named_routers
from moedist.model.routing_bias import biases_of
from moedist.router.balance.balancer import Balancer
from moedist.router.balance.counts import CHOSEN, DROPPED, FOR_BIAS
from moedist.router.balance.load import Load
from moedist.router.gate import Gate, named_gates
from moedist.runtime.checks import check_number
from moedist.runtime.pipelines import check_within_stage
from moedist.runtime.shards import share_of

# The host's copy of each gate's scale. It is NaN if the scale was given as a tensor on the device.
_scales: "weakref.WeakKeyDictionary[Gate, float]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class BalanceStats:
    """One layer's training forwards since the last reset, as tensors on its device.

    tokens_per_expert: int64 [E], the unmasked tokens that chose each expert, dropped or not.
    dropped_per_expert: int64 [E], those of them that exceeded its capacity.
    losses: the mean value of each loss that is on, with its coefficient, by its name in `BalanceConfig`.
    """

    tokens_per_expert: Tensor
    dropped_per_expert: Tensor
    losses: dict[str, Tensor]

    @property
    def worst_load(self) -> Tensor:
        """The busiest expert's token count divided by the mean count, or 0 with no tokens."""
        counts = self.tokens_per_expert
        return counts.max() * len(counts) / counts.sum().clamp_min(1)

    @property
    def dropped(self) -> Tensor:
        """The number of dropped tokens. A token counts once for each expert that dropped it."""
        return self.dropped_per_expert.sum()


def _counter(router: Gate | Block) -> Balancer | Load:
    """Return the object that counts a router's tokens, after moving its counts to the layer's device."""
    counter = router.balancer if isinstance(router, Gate) else router.given.load
    counter.follow(router.weight.device if isinstance(router, Gate) else router.device)
    return counter


def counters_of(model: nn.Module) -> list[Balancer | Load]:
    """List the counters of all the model's routers. There may be none."""
    return [_counter(router) for routers in (named_gates(model), named_blocks(model)) for router in routers.values()]


def _gates(model: nn.Module) -> dict[str, Gate]:
    gates = {name: router for name, router in named_routers(model).items() if isinstance(router, Gate)}
    for gate in gates.values():
        gate.balancer.follow(gate.weight.device)
    return gates


def _summed(counters: Sequence[Balancer | Load], values: Sequence[Tensor]) -> list[Tensor]:
    """Sum each layer's 1-D value over its ranks, in one collective for all layers that have the same ranks."""
    totals = list(values)
    batches: dict[tuple[dist.ProcessGroup | None, torch.device], list[int]] = {}
    for index, counter in enumerate(counters):
        batches.setdefault((counter.group, values[index].device), []).append(index)
    for group, _ in batches:
        check_within_stage(group, [counter for counter in counters if counter.group is group], counters_of)
    for (group, _), indices in batches.items():
        if group is not None:
            dist.all_reduce(joined := torch.cat([values[index] for index in indices]), group=group)
            for index, total in zip(indices, joined.split([len(values[index]) for index in indices]), strict=True):
                totals[index] = total
    return totals


def set_balance_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Give the factor by which the loss is multiplied before `backward`, so that the balancing losses get it too.

    That is 1 / n for n micro-batches, times a loss scaler's scale. It is 1 at first; a backward takes the latest.
    A tensor's present value is copied, with no wait for the device.
    """
    _set_scale(_gates(model).values(), scale)


@torch.no_grad()
def _set_scale(gates: Iterable[Gate], scale: float | Tensor) -> None:
    if not isinstance(scale, Tensor):
        check_number("scale", float(scale) if isinstance(scale, numbers.Real) else scale)
    elif scale.numel() != 1:
        raise ValueError(f"scale has the shape {tuple(scale.shape)}; it must be a number or a tensor of one element")
    for gate in gates:
        if isinstance(scale, Tensor) and not scale.is_cpu:
            gate.balancer.scale.copy_(scale.reshape(()))
            _scales[gate] = math.nan
        else:
            gate.balancer.scale.fill_(float(scale))
            _scales[gate] = float(scale)


@contextlib.contextmanager
def scaling_balance(model: nn.Module, micro_batches: int, scale: float | Tensor | None) -> Iterator[None]:
    """Set the balancing losses' scale inside this block, by default to 1 / `micro_batches`. There may be no gate."""
    gates = [module for module in model.modules() if isinstance(module, Gate)]
    gates = [gate for gate in gates if gate.config.balance.losses]
    known = [_scales.get(gate, 1.0) for gate in gates]
    if scale is None and not all(math.isclose(each, 1) or math.isclose(each, 1 / micro_batches) for each in known):
        raise ValueError(
            f"accumulate would replace the factor from set_balance_scale with 1 / {micro_batches}; "
            "leave out that call, and give any other factor as accumulate's balance_scale="
        )
    for gate in gates:
        gate.balancer.follow(gate.weight.device)
    before = [gate.balancer.scale.clone() for gate in gates]
    _set_scale(gates, 1 / micro_batches if scale is None else scale)
    try:
        yield
    finally:
        for gate, value, number in zip(gates, before, known, strict=True):
            gate.balancer.scale.copy_(value)
            _scales[gate] = number


def set_balance_group(model: nn.Module, group: dist.ProcessGroup | None) -> None:
    """Name the ranks that run these same layers on other tokens. None, the default, is all ranks.

    They are the ranks of `global_aux_loss`, `update_balance` and `balance_stats`. Pipeline stages need this.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group={group!r} must be None or a ProcessGroup with this rank, such as mesh.get_group('dp')")
    for router in named_routers(model).values():
        _counter(router).group_name = None if group is None else group.group_name


@torch.no_grad()
def update_balance(model: nn.Module, *, rate: float | None = None) -> None:
    """Move each expert's bias by `bias_update_rate`: up if it had fewer tokens than the mean, and down if more.

    Call it on all ranks, once per optimizer step. It counts all ranks' training tokens since the last call.
    A router that is not moedist's, such as a converted model's, keeps its bias unless there is a `rate`.
    """
    gates, experts = gates_and_experts(model)
    moves: list[tuple[Balancer | Load, Tensor, float]] = []
    if rate is not None:
        check_number("rate", rate, 0)
        blocks = named_blocks(model)
        moves += [(_counter(blocks[name]), bias, rate) for name, bias in biases_of(blocks).items()]
    for gate in gates:
        if gate.config.balance.bias_update_rate:
            moves.append((_counter(gate), cast(Tensor, gate.correction()), gate.config.balance.bias_update_rate))
    counters = [counter for counter, _, _ in moves]
    totals = _summed(counters, [counter.counts[FOR_BIAS] for counter in counters])
    for (_, bias, size), counts in zip(moves, totals, strict=True):
        signs = (counts.sum() - counts * len(counts)).sign().view(bias.shape)
        bias.add_(share_of("bias", signs.float(), bias) if isinstance(bias, DTensor) else signs, alpha=size)
    for counter in counters:
        counter.counts[FOR_BIAS].zero_()
    for layer in experts:  # with or without a rate, the next update of another router's bias counts from here
        state_of(layer).given.load.clear(FOR_BIAS)


def running_sums(routers: Mapping[str, Gate | Block]) -> dict[str, dict[str, Tensor]]:
    """Return what each router has counted for its bias and statistics, summed over its ranks, which must all call."""
    counters = [_counter(router) for router in routers.values()]
    counts = _summed(counters, [counter.counts.flatten().clone() for counter in counters])
    sums = _summed(counters, [counter.loss_sums.clone() for counter in counters])
    return {name: {"counts": c, "loss_sums": s} for name, c, s in zip(routers, counts, sums, strict=True)}


def set_running_sums(routers: Mapping[str, Gate | Block], sums: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Restore what `running_sums` gave. The first of a layer's ranks takes the totals, and all else starts at zero."""
    for name, router in routers.items():
        counter = _counter(router)
        saved = sums.get(name, {}) if counter.group is None or counter.group.rank() == 0 else {}
        for key, own in (("counts", counter.counts), ("loss_sums", counter.loss_sums)):
            own.zero_()
            if key in saved:
                own.copy_(saved[key].view_as(own))


def balance_stats(model: nn.Module, *, reset: bool = False, over_ranks: bool = False) -> dict[str, BalanceStats]:
    """Return each layer's statistics, by its name in `model`. Nothing waits for the device until a value is read.

    `reset` starts them anew, and does not affect the bias. `over_ranks` sums the counts and averages the losses over
    the ranks, all of which must then call.
    """
    routers = named_routers(model)
    counters = [_counter(router) for router in routers.values()]
    counts = [counter.counts[CHOSEN : DROPPED + 1].flatten().clone() for counter in counters]
    sums = [counter.loss_sums for counter in counters]
    if over_ranks:
        counts, sums = _summed(counters, counts), _summed(counters, sums)
    stats = {}
    for (name, router), counter, count, loss_sums in zip(routers.items(), counters, counts, sums, strict=True):
        means = (loss_sums[:-1] / loss_sums[-1].clamp_min(1)).float()
        chosen, dropped = count.chunk(2)
        losses = router.config.balance.losses if isinstance(router, Gate) else ()
        stats[name] = BalanceStats(chosen, dropped, dict(zip(losses, means, strict=True)))
        if reset:
            counter.counts[CHOSEN : DROPPED + 1].zero_()
            counter.loss_sums.zero_()
    return stats
