"""`Recording`: writes down the torch ops of a function that runs on fake tensors, and knows where each tensor lies."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from moedist.runtime import compat
from moedist.runtime.replay.arguments import ALIGNMENT, leaves
from moedist.runtime.replay.script import Script

T = TypeVar("T")
aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class _Current(threading.local):
    recording: "Recording | None" = None


current = _Current()


class Recording(compat.DispatchMode):
    """A dispatch mode that adds each allocation and torch op to a script.

    A view's address follows from its buffer's, so a replay makes the view only for a torch op or for the result.
    """

    def __init__(self, script: Script, device: torch.device, given: list[Tensor]):
        super().__init__()
        self.script, self.device = script, device
        self.runs_torch_ops = False
        self._buffers = {tensor.untyped_storage(): self._buffer(tensor) for tensor in given}
        self._given = set(self._buffers)

    def _buffer(self, tensor: Tensor) -> tuple[str, Any]:
        return "p" + self.script.expression(tensor)[1:], _offset(tensor)

    def address(self, tensor: Tensor) -> str:
        """Code that gives the tensor's address."""
        if tensor.device != self.device:
            raise ValueError(f"a kernel on {self.device} was given a tensor on {tensor.device}")
        self.script.expression(tensor)  # raises if it is no tensor of this recording
        start, origin = self._buffers[tensor.untyped_storage()]
        offset = _offset(tensor) - origin
        return start if type(offset) is int and not offset else f"{start} + {self.script.expression(offset)}"

    @contextlib.contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """Show the steps that are recorded meanwhile as one range in a profiler's trace."""
        script, name = self.script, self.script.new_name("range")
        maker, label = script.constant(torch.profiler.record_function), script.constant(label)
        script.add(f"if profiled: {name} = {maker}({label}).__enter__()")
        yield
        script.add(f"if profiled: {name}.__exit__(None, None, None)")

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = kwargs["out"] if "out" in kwargs else op(*args, **kwargs)  # such fake kernels refuse symbolic sizes
        script, tensors = self.script, [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if result is not None and not tensors:  # a question about a tensor's shape or device
            return result
        if op.overloadpacket in ALLOCATIONS and result.device == self.device:
            layout = script.listed([tuple(result.shape), result.stride(), result.dtype])
            name = script.name_tensor(result)
            script.add(f"{name} = empty({layout}){self._new_buffer(result)}", [name])
            return result
        if op is aten.detach.default and result.untyped_storage() not in self._given:  # torch adds many of these
            script.name_tensor(result, script.expression(args[0]))
            return result

        keywords = "".join(f"{key}={script.expression(value)}, " for key, value in kwargs.items())
        call = f"{script.constant(compat.without_wrapper(op))}({script.listed(args)}{keywords})"
        outputs = [result] if isinstance(result, Tensor) else result or []
        names = [
            "_" if not isinstance(each, Tensor) or script.knows(each) else script.name_tensor(each) for each in outputs
        ]
        code = f"{', '.join(names)}{'' if isinstance(result, Tensor) else ','} = {call}" if set(names) - {"_"} else call
        for tensor in tensors:
            if tensor.untyped_storage() not in self._buffers:
                # A fake kernel only predicts the strides, on which the launches that follow depend.
                layout = script.listed([tensor, tuple(tensor.shape), tensor.stride()])
                code += f"\n{script.constant(compat.assert_size_stride)}({layout}){self._new_buffer(tensor)}"
        self.runs_torch_ops = True
        script.add(code, [name for name in names if name != "_"] if op.is_view else ())
        return result

    def _new_buffer(self, tensor: Tensor) -> str:
        address, _ = self._buffers[tensor.untyped_storage()] = self._buffer(tensor)
        return f"; {address} = t{address[1:]}.data_ptr()"


def _offset(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def is_aligned(tensor: Tensor) -> bool:
    """Whether the tensor's address is a multiple of 16. A recording's fake tensors have theirs as a storage offset."""
    return bool((tensor.data_ptr() if current.recording is None else _offset(tensor)) % ALIGNMENT == 0)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Step out of any recording or trace, for work that is done once and gives no tensor."""
    recording, current.recording = current.recording, None
    try:
        with compat.without_dispatch_modes():
            yield
    finally:
        current.recording = recording


def ambient(read: Callable[[], T]) -> T:
    """`read()`, for state that is not among the arguments. A recording holds only as long as it gives the same."""
    value = read()
    if (recording := current.recording) is not None:
        recording.script.require(f"{recording.script.constant(read)}() == {recording.script.constant(value)}")
    return value
