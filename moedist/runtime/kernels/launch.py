"""`@kernel`: `triton.jit` with a faster launch of a kernel that has been compiled already.

A step has about thirty launches, and Triton's own search for the compiled kernel costs more than the launch itself.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from moedist.runtime import compat
from moedist.runtime.kernels.triton_support import check_current_device
from moedist.runtime.replay.launches import record_launch
from moedist.runtime.replay.recording import current

PLAIN = frozenset({int, bool, float, type(None)})
# What Triton is told unless a launch says otherwise. Its own default for fusing multiplies and adds depends on its
# version and on the environment, and so a kernel's speed and last bits would too.
DEFAULTS = {"enable_fp_fusion": True}


def _lower(args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return `args` with addresses in place of tensors, and for each argument all that Triton may specialize on."""
    values, kinds = list(args), list(args)
    for index, arg in enumerate(args):
        if type(arg) in PLAIN:
            continue
        if isinstance(arg, Tensor):
            values[index] = address = arg.data_ptr()
            kinds[index] = arg.dtype, address % 16, arg.is_cuda  # Triton refuses a pointer that the GPU cannot read
        elif isinstance(arg, tuple):
            values[index], kinds[index] = map(tuple, _lower(arg))
        elif isinstance(arg, TensorDescriptor):
            kinds[index] = arg.base.dtype, *arg.block_shape
    return values, kinds


class Kernel:
    """A Triton kernel, launched as `kernel[grid](*args, **options)`. Only constants and options go by keyword."""

    def __init__(self, function: Callable[..., None], varying: Sequence[str] = ()):
        self.jit = triton.jit(function, do_not_specialize=list(varying))
        parameters = inspect.signature(function).parameters
        self.constants = {name for name, parameter in parameters.items() if parameter.annotation is tl.constexpr}
        self.varying = set(varying)
        self._varying = [self.jit.arg_names.index(name) for name in varying]
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self.launch, grid)

    def launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if current.recording is not None:
            record_launch(current.recording, self, grid, args, DEFAULTS | options)
            return
        interpreted = not isinstance(self.jit, triton.JITFunction)
        if interpreted or compat.triton_launches_are_watched(triton):
            self.jit[grid](*args, **DEFAULTS | options)
            return
        active, (values, kinds) = driver.active, _lower(args)
        for index in self._varying:
            kinds[index] = args[index] < 2**31
        device = active.get_current_device()
        key = device, *kinds, *options.items()
        if known := self._compiled.get(key):
            compiled, constants = known
            compat.launch_compiled(compiled, grid, active.get_current_stream(device), values + constants)
            return
        check_current_device(device)
        compiled = self.jit[grid](*args, **DEFAULTS | options)
        if compiled is not None and compiled.metadata.target.backend == "cuda":  # AMD specializes on sizes too
            self._compiled[key] = compiled, [options[name] for name in self.jit.arg_names[len(args) :]]


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a Triton kernel. `varying` names the counts that change between calls and must not cause a recompile."""
    return functools.partial(Kernel, varying=varying)
