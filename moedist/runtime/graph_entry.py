"""The compiler's way into `@in_graph` functions. It is a module of its own because it imports the compiler, slowly."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from moedist.runtime import compat
from moedist.runtime.stage import IN_GRAPH


@torch.compiler.assume_constant_result
def takes_sizes_from_data(unasked: bool) -> bool:
    """Whether the graph that is being built may do so: with `fullgraph=True`, or `capture_scalar_outputs`.

    With `unasked`, it is also made to inside an activation checkpoint.
    """
    if compat.compiler_captures_scalars():
        return True
    if not compat.compiler_is_in_checkpoint():
        return False
    if unasked:
        compat.capture_scalars_in_this_graph()
    else:
        warnings.warn(
            "experts with replicas or budgets break the graph inside an activation checkpoint, so torch.compile runs "
            "all of that checkpoint eagerly; pass fullgraph=True, or compile inside it, as in "
            "checkpoint(torch.compile(block), x)",
            stacklevel=1,
        )
    return unasked


@torch.compiler.assume_constant_result
def in_checkpoint() -> bool:
    return not torch.compiler.is_exporting() and compat.compiler_is_in_checkpoint()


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
