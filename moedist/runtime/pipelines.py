"""Which modules are stages of a pipeline. Nothing marks them, so our layers notice it when a schedule runs them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from moedist.runtime import compat


class PipelinePart(NamedTuple):
    """A module that `torch.distributed.pipelining` has run.

    number: its stage's index.
    others: the ranks of its pipeline beside this one.
    scales_gradients: whether the schedule divides the gradients by the number of micro-batches.
    """

    module: nn.Module
    number: int
    others: frozenset[int]
    scales_gradients: bool
    schedule_id: int


_parts: "weakref.WeakKeyDictionary[Any, PipelinePart]" = weakref.WeakKeyDictionary()  # by torch's stage


def notice_stage() -> compat.PipelineCall | None:
    """What a pipeline is doing now, if it is running the caller."""
    call = compat.pipeline_call()
    if call is not None:
        stage, known = call.stage, _parts.get(call.stage)
        if known is None or known.schedule_id != id(call.schedule):
            _check_split_backward(call)
            ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
            others = frozenset(ranks) - {dist.get_rank()}
            about_schedule = call.scales_gradients, id(call.schedule)
            _parts[stage] = PipelinePart(stage.submod, stage.stage_index, others, *about_schedule)
    return call


def _check_split_backward(call: compat.PipelineCall) -> None:
    """torch finds the weights' half from the parameters that a stage has between its forward and its backward."""
    for module in call.stage.submod.modules() if call.splits_backward else ():
        if not compat.SPLITS_FUNCTIONS:
            problem = "this torch cannot compute through an autograd function; install torch 2.14 or later"
        elif isinstance(module, nn.parallel.DistributedDataParallel) and module.process_group.size() > 1:
            problem = "DistributedDataParallel does not reduce; use fully_shard with reshard_after_forward=False"
        elif compat.fsdp_reshards_after_forward(module):
            problem = "miss the parameters that FSDP has freed; give fully_shard reshard_after_forward=False"
        else:
            continue
        raise ValueError(
            f"{type(call.schedule).__name__} splits its backwards, whose gradients {problem}, or take a schedule with "
            "whole backwards, such as ScheduleInterleaved1F1B"
        )


def infers_shapes() -> bool:
    """Whether a pipeline is running the caller only to learn its shapes."""
    call = notice_stage()
    return call is not None and call.infers_shapes


def parts_with(parameters: Iterable[Tensor]) -> Iterator[PipelinePart]:
    """The stages that hold any of these parameters."""
    held = set(parameters) if _parts else set()
    return (part for part in list(_parts.values()) if not held.isdisjoint(part.module.parameters()))


def check_within_stage(
    group: dist.ProcessGroup | None, counters: Iterable[object], within: Callable[[nn.Module], Iterable[object]]
) -> None:
    """Raise if any of these counters is `within` a stage, and the ranks of their group run other stages too."""
    ranks = dist.get_process_group_ranks(group) if group is not None and _parts else ()
    for part in list(_parts.values()):
        if not part.others.isdisjoint(ranks) and not set(counters).isdisjoint(within(part.module)):
            raise ValueError(
                f"a layer of the pipeline's stage {part.number} would add its counts to those of other stages' "
                "layers; give set_balance_group the ranks that run this stage, such as mesh['dp'].get_group()"
            )
