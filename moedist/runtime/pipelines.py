"""Which modules are stages of a pipeline. Nothing marks them, so our layers notice it when a schedule runs them."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moedist.runtime import compat

# torch 2.11's split backward loses hold of an autograd function's node, and adds up its different outputs' gradients.
SPLITS_FUNCTIONS = torch.__version__ >= "2.14"


class PipelinePart(NamedTuple):
    """A module that `torch.distributed.pipelining` has run.

    number: its stage's index.
    others: the other ranks of its pipeline.
    scales_gradients: whether the schedule divides the gradients by the number of micro-batches.
    schedule_id: the `id` of the schedule that ran it last.
    """

    module: nn.Module
    number: int
    others: frozenset[int]
    scales_gradients: bool
    schedule_id: int


_parts: "weakref.WeakKeyDictionary[Any, PipelinePart]" = weakref.WeakKeyDictionary()  # by torch's stage
_counted: "weakref.ref[Tensor] | None" = None  # the bitmap of the last forward whose counting has looked for a stage


def notice_stage(counted: Tensor | None = None) -> compat.PipelineCall | None:
    """Remember the stage that runs the caller, if any, and return what the pipeline is doing with it.

    Looking is slow. A forward that looks as it counts its tokens passes its bitmap, so that its exchange need not.
    """
    global _counted
    if compat.PIPELINING not in sys.modules:
        return None
    _counted = None if counted is None else weakref.ref(counted)
    call = compat.pipeline_call()
    if call is not None:
        stage, known = call.stage, _parts.get(call.stage)
        if known is None or known.schedule_id != id(call.schedule):
            _check_split_backward(call)
            ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
            others = frozenset(ranks) - {dist.get_rank()}
            scales_gradients = getattr(call.schedule, "scale_grads", False)
            _parts[stage] = PipelinePart(stage.submod, stage.stage_index, others, scales_gradients, id(call.schedule))
    return call


def notice_stage_of_exchange(bitmap: Tensor) -> None:
    """Call `notice_stage`, unless the forward that is about to send this routing did so as it counted the tokens."""
    global _counted
    if _counted is None or _counted() is not bitmap:
        notice_stage()
    _counted = None


def _splits_backward(call: compat.PipelineCall) -> bool:
    """Whether the schedule runs any backward in two halves, for the input and for the weights."""
    by_rank = (getattr(call.schedule, "pipeline_order", None) or {}).values()
    halves = any(each and each.computation_type.name == "BACKWARD_WEIGHT" for own in by_rank for each in own)
    return halves and call.stage.dw_builder is None


def _check_split_backward(call: compat.PipelineCall) -> None:
    """Raise if a split backward would give wrong gradients.

    torch finds the weights' half from the parameters that a stage has between its forward and its backward.
    """
    for module in call.stage.submod.modules() if _splits_backward(call) else ():
        if not SPLITS_FUNCTIONS:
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


def infers_shapes(counted: Tensor | None = None) -> bool:
    """Whether a pipeline is running the caller only to learn its shapes. `counted` is that of `notice_stage`."""
    call = notice_stage(counted)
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
