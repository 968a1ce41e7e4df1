"""`@kernel`: `triton.jit` with a shorter way to a kernel that is compiled already.

A step has about thirty launches, and Triton's own search for the compiled kernel costs more than the launch itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

PLAIN = frozenset({int, bool, float, type(None)})


def _lower(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """`args` with addresses in place of tensors, and for each one all that Triton may specialize on."""
    values, kinds = list(args), list(args)
    for index, arg in enumerate(args):
        if type(arg) in PLAIN:
            continue
        if isinstance(arg, Tensor):
            values[index] = address = arg.data_ptr()
            kinds[index] = arg.dtype, address % 16, arg.is_cuda  # Triton refuses a pointer that the card cannot read
        elif isinstance(arg, tuple):
            values[index], kinds[index] = map(tuple, _lower(arg))
        elif isinstance(arg, TensorDescriptor):
            kinds[index] = arg.base.dtype, *arg.block_shape
    return values, kinds


def _watched() -> bool:
    """Whether a profiler has asked Triton to show it each launch."""
    before, after = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class Kernel:
    """Launched as `kernel[grid](*args, **options)`, where only constants and Triton's options go by keyword."""

    def __init__(self, function: Callable[..., None], varying: Sequence[str] = ()):
        self.jit = triton.jit(function, do_not_specialize=list(varying))
        self._varying = [self.jit.arg_names.index(name) for name in varying]
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self.launch, grid)

    def launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if not isinstance(self.jit, triton.JITFunction) or _watched():  # in the interpreter, nothing is compiled
            self.jit[grid](*args, **options)
            return
        gpu, (values, kinds) = driver.active, _lower(args)
        for index in self._varying:
            kinds[index] = args[index] < 2**31
        device = gpu.get_current_device()
        key = device, *kinds, *options.items()
        if known := self._compiled.get(key):
            compiled, constants = known
            where = *(*grid, 1, 1)[:3], gpu.get_current_stream(device)
            compiled.run(*where, compiled.function, compiled.packed_metadata, None, None, None, *values, *constants)
            return
        compiled = self.jit[grid](*args, **options)
        if compiled is not None and compiled.metadata.target.backend == "cuda":  # AMD's also look at tensors' sizes
            self._compiled[key] = compiled, [options[name] for name in self.jit.arg_names[len(args) :]]


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """`varying` names the counts that change from call to call, for whose values nothing is compiled again."""
    return functools.partial(Kernel, varying=varying)
