"""What runtime/replay needs to record on fake tensors with symbolic sizes, and to replay.

Some of the imports take a second, so they wait until they are needed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
NAMES_IN_SIZES = {"math": math, "torch": torch}
assert_size_stride = torch._C._dynamo.guards.assert_size_stride
_KEYS = torch._C.DispatchKey
_AUTOGRAD_AND_AUTOCAST = functools.reduce(
    torch._C.DispatchKeySet.__or__,
    map(torch._C.DispatchKeySet, (_KEYS.AutogradFunctionality, _KEYS.AutocastCUDA, _KEYS.AutocastCPU)),
)
without_autograd_or_autocast = functools.partial(torch._C._ExcludeDispatchKeyGuard, _AUTOGRAD_AND_AUTOCAST)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def symbolic_fake_mode() -> Any:
    """A mode for fake tensors whose sizes may be symbols. It refuses ops whose results' shapes depend on values."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    symbols = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
    return FakeTensorMode(shape_env=symbols, allow_fallback_kernels=False)


def new_symbol(fake_mode: Any, value: int, name: str) -> torch.SymInt:
    """A size of at least 2. Where code branches on it, it acts as `value`, and the mode notes the condition."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbols = fake_mode.shape_env
    return symbols.create_symintnode(symbols.create_symbol(value, LocalSource(name), DimDynamic.DYNAMIC), hint=value)


def conditions_on_sizes(fake_mode: Any) -> list[str]:
    """Python for all that the code under this mode has learned about its symbols."""
    return list(dict.fromkeys(_python(guard.expr) for guard in fake_mode.shape_env.guards))


def python_for(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> str:
    return _python(size.node.expr)


def _python(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def without_wrapper(op: Any) -> Callable[..., Any]:
    """The C++ function behind an overload in `torch.ops`."""
    return op._op


def allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """`torch.empty_strided` on the current device. It skips the dispatcher, unless that would fill the memory."""
    if torch._C._get_deterministic_algorithms():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cpu if device.index is None else guards._empty_strided_cuda
