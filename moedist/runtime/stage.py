"""`@stage`: a part of a step that only allocates and launches, and how `torch.compile` comes to see it as one op.

A stage takes typed values that hold tensors, and frozen descriptions such as a backend. It must not wait for the
device, communicate, change a tensor that it was given, or read a module. An eager call is replayed.

While the compiler traces, the same call becomes a custom op. The op takes the values' tensors and symbolic sizes as
flat lists, and all the rest as one string. Its output shapes come from running the stage itself on fake tensors, where
each kernel's op only allocates (see `with_kernel`). Stages have no derivative: an autograd function calls them, the
same one in eager and in compiled code.
"""

import base64
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from moedist.runtime import compat
from moedist.runtime.nested import flatten, unflatten
from moedist.runtime.profiling import profile_range
from moedist.runtime.replay import recorded
from moedist.runtime.replay.recording import current

Function = TypeVar("Function", bound=Callable[..., Any])

IN_GRAPH: dict[str, Callable[..., Any]] = {}
# An op gives only tensors, so its fake run leaves the skeleton of the stage's result here for the caller.
_results: dict[tuple[str, str], Any] = {}


class _OpSlot(int):
    """A `Slot` of an op's own lists. A stage's arguments and results may hold skeletons, which stay as they are."""


def define_op(
    name: str, function: Callable[..., Any], fake: Callable[..., Any] | None, tags: Sequence[torch.Tag] = ()
) -> Callable[..., Any]:
    """The op `moedist::name`. It has no derivative, unless it has no `fake` and so is traced through.

    A call of a `torch.library.custom_op` would cost several times as much.
    """
    name, tags = f"moedist::{name}", (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags)
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()), tags=tags)
    torch.library.impl(name, "CompositeImplicitAutograd" if fake is None else "CompositeExplicitAutograd", function)
    if fake is not None:
        torch.library.register_fake(name, fake)
    return getattr(torch.ops.moedist, name.removeprefix("moedist::")).default


def stage(label: str, *, random: bool = False) -> Callable[[Function], Function]:
    """Declare a stage, which profilers show as `label`. With `random` it may draw from torch's generator.

    Call it with positional arguments. A result may be one of the tensors that it was given, but not a view of one.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        name, eager = function.__qualname__.replace(".", "_"), recorded(profile_range(label)(function))

        def run(call: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
            skeleton, found = flatten(
                eager(*unflatten(_decoded(call), [*tensors, *sizes], _OpSlot)), Tensor, tensors, _OpSlot
            )
            if compat.tracing():
                _results[name, call] = skeleton
            return [tensor.contiguous() for tensor in found[len(tensors) :]]

        op = define_op(name, run, run, (torch.Tag.nondeterministic_seeded,) if random else ())

        @functools.wraps(function)
        def call_stage(*args: Any) -> Any:
            if not compat.tracing() or current.recording is not None:
                return eager(*args)
            tensors = flatten(args)[1]
            skeleton, leaves = flatten(args, (Tensor, torch.SymInt), tensors, _OpSlot)
            call = base64.b64encode(pickle.dumps(skeleton)).decode()
            outputs = op(call, tensors, leaves[len(tensors) :])
            return unflatten(_results[name, call], [*tensors, *outputs], _OpSlot)

        return call_stage

    return decorate


@functools.cache
def _decoded(call: str) -> Any:
    return pickle.loads(base64.b64decode(call))


def in_graph(function: Function) -> Function:
    """Have `torch.compile` trace the function by running it on fake tensors, instead of reading its bytecode.

    The function may then use any Python, and call stages. Its arguments and results must be tensors, numbers, strings,
    dtypes or None, and it must read no other state.
    """
    name = function.__name__.lstrip("_")
    IN_GRAPH[name] = function
    # `torch.export` would trace through an autograd function and lose its backward, so it gets the whole as one op.
    define_op(f"{name}_whole", function, None)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args)
        from moedist.runtime.graph_entry import call_in_graph

        return call_in_graph(name, *args)

    return cast(Function, call)
