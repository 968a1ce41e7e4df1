"""Private names of Triton's launches. Triton is not imported here, since a torch for CPUs comes without it."""

from collections.abc import Callable, Sequence
from typing import Any


def triton_launches_are_watched(triton: Any) -> bool:
    """Whether a profiler has asked Triton to show it each launch."""
    before, after = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def launcher_of(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What starts a compiled kernel, and what it takes between the stream and the kernel's arguments."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def launch_compiled(compiled: Any, grid: tuple[int, ...], stream: int, args: Sequence[Any]) -> None:
    """Launch what Triton has compiled, with all of the kernel's arguments and with addresses in place of tensors."""
    run, settings = launcher_of(compiled)
    run(*(*grid, 1, 1)[:3], stream, *settings, *args)
