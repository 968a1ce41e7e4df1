"""The compiler's way into `@in_graph` functions. It is a module of its own because it imports the compiler, slowly."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from moedist.runtime import compat
from moedist.runtime.stage import IN_GRAPH


@torch.compiler.assume_constant_result
def takes_sizes_from_data(replicas_or_budgets: bool) -> bool:
    """Whether the graph that is being built may do so: with `fullgraph=True`, or `capture_scalar_outputs`.

    A break inside a checkpoint leaves all of the checkpoint uncompiled, so there it also may unasked, as long as a rank
    that the compiler leaves to run eagerly can follow its peers.
    """
    if compat.compiler_captures_scalars():
        return True
    if not (checkpoints := compat.compiler_checkpoints()):
        return False
    if obstacle := _obstacle_to_following(checkpoints, replicas_or_budgets):
        warnings.warn(
            f"sharded experts break the graph inside an activation checkpoint {obstacle}, so torch.compile runs all of "
            "that checkpoint eagerly; pass fullgraph=True, or compile inside it, as in "
            "checkpoint(torch.compile(block), x)",
            stacklevel=1,
        )
    return obstacle is None


def _obstacle_to_following(checkpoints: list[object], replicas_or_budgets: bool) -> str | None:
    """What would keep an eager rank from making the transfers of its compiled peers, in their order."""
    if replicas_or_budgets:  # it would sum the gradients at other times, or not learn that they are compiled
        return "if they have replicas or budgets"
    if compat.in_ddp_forward():  # it would reduce a bucket in the midst of the transfers, on the same process group
        return "under DDP"
    if len(checkpoints) > 1:
        return "that is inside another"
    if compat.compiler_is_in_reentrant_checkpoint():  # its first forward would have no gradients, unlike theirs
        return "that is reentrant"
    if earlier := vars(checkpoints[0]).get("moedist_collective"):  # they would repeat it later, or not at all
        return f"that holds {earlier}"
    return None


@torch.compiler.assume_constant_result
def joins_checkpoint(name: str) -> bool:
    """Whether the collective that now enters the graph is inside a checkpoint, which then remembers its `name`."""
    checkpoints = [] if torch.compiler.is_exporting() else compat.compiler_checkpoints()
    for checkpoint in checkpoints:
        vars(checkpoint)["moedist_collective"] = name
    return bool(checkpoints)


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    return compat.compiler_allows_graph_breaks()


@torch.compiler.assume_constant_result
def while_tracing(function: Callable[[str], None], argument: str) -> None:
    """Call the function now, for its effect, and leave nothing of it in the graph."""
    function(argument)


@torch.compiler.allow_in_graph
def call_in_graph(name: str, *args: Any) -> Any:
    """Compiled code does not take the op, since torch would cache its trace even across a change of moedist."""
    return (getattr(torch.ops.moedist, f"{name}_whole") if torch.compiler.is_exporting() else IN_GRAPH[name])(*args)
