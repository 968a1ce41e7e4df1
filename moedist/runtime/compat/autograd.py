"""Private names of autograd and of activation checkpointing."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

in_function_transform = torch._C._are_functorch_transforms_active  # such as `torch.func.grad`
backward_id = torch._C._current_graph_task_id  # −1 outside a backward
running_node = torch._C._current_autograd_node
backward_accumulates = torch.autograd._is_checkpoint_valid  # True in `backward`, and False in `torch.autograd.grad`


@contextlib.contextmanager
def hooks_waiting(leaf: Tensor) -> Iterator[None]:
    """Keep a leaf's hooks from seeing the backwards that give it no gradient, for which autograd calls them too.

    In this block its tensor hooks are not called with None, and its post-accumulate hooks are not called at all.
    """
    before: Any = leaf._backward_hooks or {}
    after: Any = leaf._post_accumulate_grad_hooks or {}
    originals = (before, dict(before)), (after, dict(after))
    before.update({key: lambda grad, hook=hook: None if grad is None else hook(grad) for key, hook in before.items()})
    after.update(dict.fromkeys(after, lambda _: None))
    try:
        yield
    finally:
        for hooks, original in originals:
            hooks.update({key: hook for key, hook in original.items() if key in hooks})


def in_forward_mode() -> bool:
    """Whether any tensor can have a forward-mode tangent now."""
    return forward_ad._current_level >= 0


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame, and then each one above it on its stack."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _function_context(frame: FrameType, method: str) -> FunctionCtx | None:
    """The `ctx`, if the frame runs this method of an autograd function other than a compiled graph's."""
    code = frame.f_code
    if code.co_name != method or not code.co_argcount or code.co_varnames[0] == "self":
        return None
    ctx = frame.f_locals.get(code.co_varnames[0])
    return ctx if isinstance(ctx, FunctionCtx) and "CompiledFunction" not in type(ctx).__name__ else None


def _pack_hooks() -> list[Any]:
    """The first of each pair of saved-tensor hooks that is in force. torch shows only the innermost pair at a time."""
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack]


def may_be_checkpointed() -> bool:
    """A quick test that is False only if `enclosing_checkpoints` would find none."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or backward_id() != -1
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def enclosing_checkpoints() -> tuple[list[object], object | None]:
    """The activation checkpoints whose first forward runs the caller, and the innermost one that is recomputing it.

    torch has no public way to ask. Each comes as an object that lives from its forward to its backward: torch's record
    of a non-reentrant checkpoint, or the `ctx` of a reentrant one, which may be any library's autograd function.
    """
    starting: list[object] = [
        pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents
        for pack in _pack_hooks()
        if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")
    ]
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    for frame in callers(sys._getframe()) if in_function or backward_id() != -1 else ():
        if frame.f_code.co_name == "unpack_hook" and frame.f_code.co_qualname.startswith("_checkpoint_hook."):
            return starting, frame.f_locals["frame"]
        if (ctx := _function_context(frame, "backward")) is not None:
            return starting, ctx
        if (ctx := _function_context(frame, "forward")) is not None:
            starting.append(ctx)
    return starting, None


def enclosing_backwards() -> list[FunctionCtx]:
    """The `ctx` of each autograd function whose backward runs the caller, such as a reentrant checkpoint's."""
    return [ctx for frame in callers(sys._getframe()) if (ctx := _function_context(frame, "backward")) is not None]


def writes_grad_of_input(ctx: Any) -> bool:
    """Whether the running backward adds to the `.grad` of the leaf that is an autograd function's first input."""
    try:
        return backward_accumulates() or torch._C._will_engine_execute_node(ctx.next_functions[0][0])
    except RuntimeError:  # which is how it says that `torch.autograd.grad` takes that gradient
        return False
