"""`@recorded`: choosing between replaying a function, recording it, and just calling it."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from moedist.runtime import compat
from moedist.runtime.checks import check_choice
from moedist.runtime.replay.arguments import Arguments, can_be_checked, leaves
from moedist.runtime.replay.recording import Recording, current
from moedist.runtime.replay.script import MISS, Script

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_RECORDINGS = 128  # for each function
check_choice("MOEDIST_REPLAY", _switch := os.environ.get("MOEDIST_REPLAY") or "1", ("0", "1"))
# Device types whose calls are replayed. On AMD GPUs, Triton also chooses kernels by the sizes of their buffers.
REPLAY_DEVICES = {"cuda"} if _switch == "1" and not torch.version.hip else set()

RECORDINGS: dict[Callable[..., Any], list[Callable[..., Any]]] = {}
_lock = threading.RLock()


def recorded(function: Function) -> Function:
    """Replay a function that only allocates, launches kernels and calls torch ops. Call it with positional arguments.

    It must not read the device, or any state that can change and that it does not read through `ambient`. It gets no
    autocast and no derivative. Its sizes are symbols, and one that it uses as a Python `int`, as `len` does, ties the
    recording to that value.
    """
    recordings = RECORDINGS[function] = []

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args)
        if compat.has_modes():
            return _call_under_modes(call, function, args)
        if recordings and not _launches_are_watched():
            for index, replay in enumerate(recordings):
                if (result := replay(*args)) is not MISS:
                    if index:  # those in use drift to the front
                        recordings[index], recordings[index - 1] = recordings[index - 1], recordings[index]
                    return result
        return _call_anew(function, args)

    return cast(Function, call)


def _launches_are_watched() -> bool:
    return (triton := sys.modules.get("triton")) is not None and compat.triton_launches_are_watched(triton)


def _is_replayed(device_type: str) -> bool:
    return device_type in REPLAY_DEVICES


def _replay_device(args: tuple[Any, ...]) -> torch.device | None:
    """The device of the first tensor, if a call with these arguments can be replayed."""
    first = next((leaf for leaf in leaves(args) if isinstance(leaf, Tensor)), None)
    if first is None or not _is_replayed(first.device.type) or not all(map(can_be_checked, leaves(args))):
        return None
    return first.device


def _call_under_modes(call: Callable[..., Any], function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Replay only if no mode must see the ops, as a FLOP counter or an enclosing recording must."""
    if current.recording is not None or not compat.modes_can_be_skipped() or _replay_device(args) is None:
        return function(*args)
    with compat.without_modes():
        return call(*args)


def _call_anew(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    device, recordings = _replay_device(args), RECORDINGS[function]
    if (
        device is None
        or _launches_are_watched()
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    ):
        return function(*args)
    if len(recordings) >= MAX_RECORDINGS:
        _warn(function, f"it has {MAX_RECORDINGS} recordings already, for other shapes or settings")
        return function(*args)
    with _lock, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        replay, failure = _record(function, args, device)
    result = replay(*args)  # bad input raises here, with real sizes in the message
    assert result is not MISS
    if failure is not None:
        _warn(function, f"recording it failed with {failure}")
    recordings.append(replay)
    return result


def _warn(function: Callable[..., Any], reason: str) -> None:
    message = f"moedist runs {function.__qualname__} without replay, which takes more host time, because {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


@compat.outside_graph
def _record(
    function: Callable[..., Any], args: tuple[Any, ...], device: torch.device
) -> tuple[Callable[..., Any], str | None]:
    """The function that replays such calls. If the recording fails, it makes the plain call after its checks."""
    script, fake_mode = Script(), compat.symbolic_fake_mode()
    names, arguments = [f"arg{index}" for index in range(len(args))], Arguments(script, fake_mode)
    script.require(f"{script.constant(_is_replayed)}({device.type!r})")
    again = f"({', '.join(names)})"
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        fakes = [arguments.copy(arg, name) for arg, name in zip(args, names, strict=True)]
        recording = current.recording = Recording(script, device, list(arguments.tensors.values()))
        try:
            with fake_mode, recording:
                result = script.expression(function(*fakes))
            opening = arguments.repeat_changes()
        except Exception as error:
            script.steps.clear()
            return script.compile(function.__qualname__, names, [], script.constant(function) + again), repr(error)
        finally:
            current.recording = None
    for condition in compat.conditions_on_sizes(fake_mode):
        script.require(condition)
    if device.type == "cuda":
        here = f"{script.constant(torch.cuda.device)}({device.index})"
        script.checks.append(f"if {script.constant(compat.current_device)}() != {device.index}:")
        script.checks.append(f"    with {here}: return replay{again}")
    opening += [
        f"stream = {script.constant(compat.raw_stream)}({device.index})" if device.type == "cuda" else "stream = 0",
        f"empty = {script.constant(compat.allocator)}({script.constant(device)})",
        f"profiled = {script.constant(compat.profiler_enabled)}()",
    ]
    within = f"{script.constant(compat.without_autograd_or_autocast)}()" if recording.runs_torch_ops else None
    return script.compile(function.__qualname__, names, opening, result, within), None
