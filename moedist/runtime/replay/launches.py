"""Recording the launch of a Triton kernel: finding the compiled kernel, and writing down the call that starts it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moedist.runtime import compat
from moedist.runtime.kernels.triton_support import check_current_device
from moedist.runtime.nested import like
from moedist.runtime.replay.arguments import ALIGNMENT
from moedist.runtime.replay.recording import Recording


class Descriptor:
    """What Triton's launcher reads of a `TensorDescriptor`, whose own constructor needs a tensor and checks it."""

    __slots__ = "address", "padding", "shape", "strides"
    round_f32_to_tf32 = False

    def __init__(self, address: int, shape: list[int], strides: list[int], padding: str):
        self.address, self.shape, self.strides, self.padding = address, shape, strides, padding

    @property
    def base(self) -> "Descriptor":
        return self

    def data_ptr(self) -> int:
        return self.address


def record_launch(
    recording: Recording, kernel: Any, grid: Sequence[Any], args: Sequence[Any], options: dict[str, Any]
) -> None:
    """Add a launch to the recording.

    Each question that Triton would ask about a symbolic size is asked here, and so becomes one of the checks.
    """
    script, names = recording.script, kernel.jit.arg_names
    options = {name: _fixed(value) for name, value in options.items()}
    args = [*args, *(options.pop(name) for name in names[len(args) :])]
    args = [_fixed(arg) if name in kernel.constants else arg for name, arg in zip(names, args, strict=True)]
    with compat.without_dispatch_modes():
        examples = [_example(arg, name in kernel.varying) for name, arg in zip(names, args, strict=True)]
        run, settings = starter(kernel.jit, examples, options)
    values = ", ".join(_code(recording, arg) for arg in args)
    script.add(f"{script.constant(run)}({script.listed((*grid, 1, 1)[:3])}stream, {script.listed(settings)}{values})")


def starter(jit: triton.JITFunction, examples: list[Any], options: dict[str, Any]) -> tuple[Callable[..., None], Any]:
    """What starts the kernel that such arguments need, and what it takes between the stream and the arguments."""
    check_current_device(triton.runtime.driver.active.get_current_device())
    return compat.launcher_of(jit.run(*examples, grid=(1,), warmup=True, **options))


def _fixed(value: Any) -> Any:
    if isinstance(value, tuple):
        return like(value, [_fixed(item) for item in value])
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return value if kind is None else kind(value)


def _example(arg: Any, varying: bool = False) -> Any:
    """An argument without symbols or fake tensors for which Triton chooses the same kernel."""
    if isinstance(arg, tuple):
        return like(arg, [_example(item) for item in arg])
    if isinstance(arg, Tensor):
        return torch.empty(ALIGNMENT, dtype=arg.dtype, device="meta")[
            int(arg.storage_offset() % (ALIGNMENT // arg.itemsize)) :
        ]
    if isinstance(arg, TensorDescriptor):
        block = [_fixed(size) for size in arg.block_shape]
        base = torch.empty([ALIGNMENT] * len(block), dtype=arg.base.dtype, device="meta")
        return TensorDescriptor.from_tensor(base, block)
    if isinstance(arg, torch.SymInt):
        wide = 0 if -(2**31) <= arg < 2**31 else 2**32
        return wide + (2 if varying else 1 if arg == 1 else 16 if arg % 16 == 0 else 2)
    return 1.0 if isinstance(arg, torch.SymFloat) else _fixed(arg)


def _code(recording: Recording, arg: Any) -> str:
    script = recording.script
    if isinstance(arg, tuple):
        return f"({''.join(f'{_code(recording, item)}, ' for item in arg)})"
    if isinstance(arg, Tensor):
        return recording.address(arg)
    if isinstance(arg, TensorDescriptor):
        layout = script.listed([list(arg.shape), list(arg.strides), arg.padding])
        return f"{script.constant(Descriptor)}({recording.address(arg.base)}, {layout})"
    return script.expression(_fixed(arg) if isinstance(arg, torch.SymBool) else arg)
