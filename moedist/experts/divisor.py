"""What divides sharded experts' gradients, and whether the wrappers around them treat the other gradients alike.

A module cannot see its parents, and FSDP's factor may be set at any time. So each eager forward that needs gradients
compares the numbers, and so does an optimizer's step, which is all that a compiled graph leaves.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from moedist.experts.state import ExpertState, state_of
from moedist.runtime import compat
from moedist.runtime.pipelines import infers_shapes
from moedist.runtime.recomputation import sample_of

Reference = Callable[[], Any]  # a weak reference, since the modules around a layer hold that layer


def _nothing() -> None:
    return None


class Reducer(NamedTuple):
    """DDP or FSDP, which sums gradients over each of the `groups` in turn and divides them by `divisor`, if known."""

    name: str
    groups: Sequence[dist.ProcessGroup]
    divisor: float | None

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    def among(self, ranks: Sequence[int]) -> int:
        """How many of these ranks, which include this one, it sums over."""
        return math.prod(_common(dist.get_process_group_ranks(group), ranks) for group in self.groups)


@dataclass
class Surroundings:
    """What is known of the modules around one sharded layer.

    model, ddp: what `shard_experts` was given, and the `DistributedDataParallel` that has taken the layer.
    own, outer: FSDP's group with the experts' parameters, and the nearest with others that are trained.
    tensor_parallel: the groups of the `parallelize_module` plans in those modules.
    searched: the newest module, if any, that had been through `fully_shard` when the last three were found.
    token_ranks: the mesh of the last forward's tokens, if they were a DTensor.
    compared: whether the ranks of `tensor_parallel` are known to give the layer the same plain tokens.
    accepted: the numbers that passed the last check.
    """

    model: Reference = _nothing
    ddp: Reference = _nothing
    own: Reference = _nothing
    outer: Reference = _nothing
    tensor_parallel: list[dist.ProcessGroup] = field(default_factory=list)
    searched: list[Any] | None = None
    token_ranks: tuple[int, ...] = ()
    compared: bool = False
    accepted: object = None


SURROUNDINGS: weakref.WeakKeyDictionary[nn.Module, Surroundings] = weakref.WeakKeyDictionary()
COMPILED_GROUPS: set[str] = set()  # the names of the experts' process groups that any graph has been traced with


def divisor_of(state: ExpertState, ranks: int, sharing: int = 1) -> float:
    """What divides the experts' gradients, which are summed over so many `ranks`.

    Unless `shard_experts` was given a number, it is the count of losses, each of which so many ranks are `sharing`.
    """
    return state.gradient_divisor or ranks / sharing


def note_ddp(layers: Sequence[nn.Module], wrapper: nn.Module) -> None:
    for layer in (layer for layer in layers if state_of(layer).ranks):
        around = SURROUNDINGS.setdefault(layer, Surroundings())
        around.ddp, around.searched = weakref.ref(wrapper), None


def surroundings_of(layer: nn.Module) -> Surroundings:
    around = SURROUNDINGS.get(layer) or SURROUNDINGS.setdefault(layer, Surroundings())
    # Their number would not show new ones, if as many old ones had been collected.
    if around.searched != (newest := compat.COMPOSED_MODULES.keyrefs()[-1:]):
        around.searched = newest
        _search(layer, around)
    return around


def _search(layer: nn.Module, around: Surroundings) -> None:
    parts = set(layer.modules())
    inside = {module: set(module.modules()) for module in compat.fsdp_modules()}
    parents = sorted((module for module in inside if layer in inside[module]), key=lambda each: len(inside[each]))
    groups = [group for parent in parents for group in compat.own_fsdp_groups(parent)]
    around.own = next((weakref.ref(each) for each in groups if compat.fsdp_owners(each) & parts), _nothing)
    around.outer = next((weakref.ref(each) for each in groups if compat.fsdp_owners(each, True) - parts), _nothing)
    known = nn.ModuleList(each for each in (around.model(), around.ddp(), *parents) if each is not None)
    around.tensor_parallel = [group for group in compat.tensor_parallel_groups(known) if group.size() > 1]


def _fsdp(group: Any) -> Reducer:
    """The `Reducer` of one of FSDP's groups, or for None one that does nothing."""
    groups, factor = ([], None) if group is None else compat.fsdp_reduction(group)
    return Reducer("FSDP", groups, math.prod(each.size() for each in groups) if factor is None else factor)


def _outer(around: Surroundings) -> Reducer | None:
    """What reduces the gradients of the parameters beside the experts'."""
    if (ddp := around.ddp()) is not None:
        return Reducer("DDP", [ddp.process_group], ddp.process_group.size() if compat.ddp_averages(ddp) else None)
    return None if (group := around.outer()) is None else _fsdp(group)


def _common(some: Sequence[int], others: Sequence[int]) -> int:
    """How many ranks are in both lists, and at least one."""
    return max(1, len(set(some) & set(others)))


def check_surroundings(layer: nn.Module, x: Tensor, sharing: tuple[int, ...]) -> None:
    """Check a forward of trained, sharded experts, for tokens x whose loss the ranks `sharing` share."""
    around = surroundings_of(layer)
    around.token_ranks = sharing
    if not sharing and not around.compared and not infers_shapes():
        check_replicated(around, x)
    check_divisor(layer, around)


def balance_factor(layer: nn.Module, sharing: int) -> float:
    """The factor that keeps the balancing losses a mean over the batches, each of which `sharing` ranks share."""
    state, own = state_of(layer), _fsdp(surroundings_of(layer).own())
    assert state.gradient_divisor and own.divisor
    return state.gradient_divisor * own.divisor * sharing / (len(state.ranks) * own.size)


def check_replicated(around: Surroundings, values: Tensor) -> None:
    """Raise on all ranks of a tensor-parallel group if they differ in `values`, as they do with other tokens.

    Zeros, such as a warm-up's, prove nothing, so the next values are then compared too.
    """
    proven = True
    for group in around.tensor_parallel:
        with compat.without_dispatch_modes():
            samples = list[Any]([None] * group.size())
            dist.all_gather_object(samples, sample_of(values.detach()).float().nan_to_num().cpu(), group)
            first = samples[0]
            alike = all(each.shape == first.shape and (each - first).norm() <= first.norm() / 100 for each in samples)
        if not alike:
            raise ValueError(
                f"the tensor-parallel ranks {dist.get_process_group_ranks(group)} give a moedist layer plain tensors "
                "with different tokens, so its gradients would be those of several losses; give it DTensors, or list "
                "it in the parallelize_module plan, as with moedist.TokenParallel(Shard(1))"
            )
        proven = proven and bool(first.any())
    around.compared = proven


def check_divisor(layer: nn.Module, around: Surroundings) -> None:
    """Raise unless the experts' gradients and the others' are the same multiple of the same losses' sum."""
    state = state_of(layer)
    own, outer, given = _fsdp(around.own()), _outer(around), state.gradient_divisor
    if (numbers := (own, outer, given, around.token_ranks)) == around.accepted:
        return
    # The ranks that share a loss. With plain tokens each of them computes all of it.
    sharing = around.token_ranks or {r for each in around.tensor_parallel for r in dist.get_process_group_ranks(each)}
    covered = _common(state.ranks, list(sharing)) * own.among(list(sharing))
    if around.token_ranks and covered != len(sharing):
        raise ValueError(
            f"x is a DTensor on the ranks {list(sharing)}, and the experts' gradients are summed over only {covered} "
            "of them; give shard_experts a mesh that holds them all, such as one of (replicas, experts)"
        )
    if outer is not None:
        ranks = len(state.ranks) * own.size
        losses = outer.size // outer.among(list(sharing)), ranks // covered
        # With a stated divisor, further ranks may be those of a tensor parallelism that cannot be seen.
        unseen = given is not None and not sharing and ranks > outer.size
        if losses[0] != losses[1] and not unseen:
            raise ValueError(
                f"{outer.name} averages over {losses[0]} ranks, and the experts over {losses[1]}; give shard_experts a "
                f"(replicas, experts) mesh of all {outer.name}'s ranks, or fully_shard the experts over the replicas"
            )
        _compare(state, own, outer, len(around.token_ranks) or 1, unseen)
    around.accepted = numbers


def _compare(state: ExpertState, own: Reducer, outer: Reducer, sharing: int, unseen: bool) -> None:
    """Raise unless the experts' divisor matches `outer`'s. `unseen` allows for a hidden tensor parallelism."""
    given = state.gradient_divisor
    if outer.divisor is None:
        if given is None:
            warnings.warn(
                "DDP has a communication hook that may not average, as the experts do; tell shard_experts what the "
                f"hook divides by, with gradient_divisor={outer.size // sharing} for a mean or 1 for a sum",
                stacklevel=1,
            )
        return
    assert own.divisor
    divisor = divisor_of(state, len(state.ranks), sharing)
    needed = len(state.ranks) / sharing * (own.size / own.divisor) * (outer.divisor / outer.size)
    if not any(math.isclose(divisor, each) for each in (needed, *[outer.divisor / own.divisor] * unseen)):
        further = f", and then by {own.divisor:g} in their own fully_shard" if own.groups else ""
        raise ValueError(
            f"{outer.name} divides the sum of {outer.size} ranks' gradients by {outer.divisor:g}, and the experts' are "
            f"divided by {divisor:g}{further}; give shard_experts gradient_divisor={needed:.12g}"
        )
