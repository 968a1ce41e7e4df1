"""A gate that routes one rank's part of a DTensor, and balances, records and replays the whole batch."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from moedist.router.balance.balancer import Balancer
from moedist.router.gate import Gate
from moedist.router.replay.tape import Tape
from moedist.runtime import compat
from moedist.runtime.token_split import TokenSplit


def balancers_in(module: nn.Module) -> list[Balancer]:
    return [each for each in module.modules() if isinstance(each, Balancer)]


@contextlib.contextmanager
def routing_part(gate: nn.Module, split: TokenSplit) -> Iterator[None]:
    """In this block `gate`, which may be a user's own, takes this rank's part of the tokens."""
    for module in gate.modules():
        if module in compat.COMPOSED_MODULES or compat.CHECKPOINTED_MODULE in dict(module.named_children()):
            raise ValueError(
                "x is a DTensor, and the gate has a fully_shard or a checkpoint of its own; wrap the whole layer"
            )
    with contextlib.ExitStack() as scope:
        for balancer in balancers_in(gate):
            check_balancing_group(balancer.group, split, balancer.training)
            scope.callback(setattr, balancer, "split", None)
            balancer.split = split
        for module in gate.modules():
            if isinstance(module, Gate):
                scope.enter_context(_taping_whole(module.tape, split))
        scope.enter_context(split.summing_gradients(gate))
        yield


def check_balancing_group(group: dist.ProcessGroup | None, split: TokenSplit, training: bool) -> None:
    """A rank counts its own part, so only a sum over all ranks of the split gives the batch's counts."""
    if group is not dist.group.WORLD and training and torch.is_grad_enabled():
        ranks = dist.get_process_group_ranks(group)
        if not set(split.ranks) <= set(ranks):
            raise ValueError(
                f"x is a DTensor on the ranks {list(split.ranks)}, each of which counts a part of its tokens, and the "
                f"balancing group has the ranks {ranks}; give set_balance_group a group that holds them all"
            )


@contextlib.contextmanager
def _taping_whole(tape: Tape, split: TokenSplit) -> Iterator[None]:
    imposed, recorded, parts = tape.imposed, tape.recorded, list[torch.Tensor]()
    tape.imposed, tape.recorded = split.part("the bitmap to replay", imposed), None if recorded is None else parts
    try:
        yield
    finally:
        tape.imposed, tape.recorded = imposed, recorded
    for part in parts:
        with compat.without_dispatch_modes():  # a checkpoint's recomputation does not record
            tape.record(split.whole(part).view(*split.shape, part.shape[1]))
