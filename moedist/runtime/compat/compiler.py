"""Private names of torch's compiler and profiler, and of the modes that watch each op."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy

from moedist.runtime.compat.autograd import callers

outside_graph = torch._disable_dynamo  # unlike `torch.compiler.disable`, it does not import the compiler until called
profiler_enabled = torch.autograd._profiler_enabled
_FAKE = torch._C._TorchDispatchModeKey.FAKE


def tracing() -> bool:
    """Whether tensors are fake, and so have shapes but no values, as they are while the compiler builds a graph."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def compiler_captures_scalars() -> bool:
    """Whether `torch.compile`, which must be at work, takes `Tensor.item` into its graph."""
    return torch._guards.TracingContext.get().fake_mode.shape_env.allow_scalar_outputs  # type: ignore[union-attr]


def compiler_allows_graph_breaks() -> bool:
    """Whether `torch.compile`, which must be reading bytecode, was called without `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().one_graph


def compiler_checkpoints() -> list[object]:
    """An object for each activation checkpoint that `torch.compile`, which must be reading bytecode, is inside."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return [
        each for each in InstructionTranslator.current_tx().output.tracers if "checkpoint" in str(each.source_target)
    ]


def compiler_is_in_reentrant_checkpoint() -> bool:
    """Whether one of those is reentrant, which is torch's default. Only the compiler's own stack shows that."""
    frames = (frame for frame in callers(sys._getframe()) if frame.f_code.co_name == "_call_function")
    options = (frame.f_locals["checkpoint_kwargs"] for frame in frames if "checkpoint_kwargs" in frame.f_locals)
    flags = (each.get("use_reentrant") for each in options)
    return any(flag is None or flag.as_python_constant() is not False for flag in flags)


def sizes_in(table: Tensor) -> list[list[Any]]:
    """The entries of a traced matrix of counts, as symbols whose values are known only when the graph runs.

    The compiler may have been told to allow no such symbols. They are allowed for good only once it writes the graph,
    since it has then read the user's code, in which a `tolist` must still be a graph break.
    """
    # A run that only finds shapes writes no graph, and would complain of symbols that are not in its result.
    writing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    symbols = torch._C._get_dispatch_mode(_FAKE).shape_env
    with contextlib.ExitStack() as scope:
        if not writing:
            scope.enter_context(symbols.ignore_fresh_unbacked_symbols())
            scope.callback(setattr, symbols, "settings", symbols.settings)
        symbols.settings = dataclasses.replace(symbols.settings, allow_scalar_outputs=True)
        rows = [[entry.item() for entry in row] for row in table]
    for row in rows:
        for size in row:
            torch._check(size >= 0)
    return rows


def never_recompute(result: Tensor) -> None:
    """Have a graph's backward save this result of a stage if it needs it, even inside a checkpoint."""
    if (writer := torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)) is not None:
        from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
        from torch.fx.experimental.proxy_tensor import get_proxy_slot

        if (slot := get_proxy_slot(mb_unwrap_functional_tensor(result), writer.tracer, None)) is not None:
            for node in (slot.proxy.node, *slot.proxy.node.all_input_nodes):  # the item, and the op that gives the list
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def under_dispatch_mode() -> bool:
    """Whether the compiler, selective checkpointing or another tool is watching each op."""
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hide ops from selective checkpointing, which must see the same ones in both forwards, and from the compiler."""
    return _disable_current_modes() if under_dispatch_mode() else contextlib.nullcontext()


def has_modes() -> bool:
    """Whether a dispatch mode or a torch function mode, such as `torch.set_default_device`'s, is in force."""
    return under_dispatch_mode() or torch._C._is_torch_function_mode_enabled()


def modes_can_be_skipped() -> bool:
    """Whether all dispatch modes are selective checkpointing's, which recomputes what it does not see."""
    return all(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_dispatch_modes(), torch._C.DisableTorchFunction():
        yield
