"""Running kernels. This file is the one place that chooses between a kernel and its plain-torch reference.

launch.py launches Triton's kernels. nvrtc.py compiles the CUDA kernels of csrc/, and driver.py launches those.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from moedist.runtime import compat
from moedist.runtime.precision import without_autocast
from moedist.runtime.replay.recording import current

P = ParamSpec("P")
R = TypeVar("R")

# Device types whose tensors go to the kernels. The tests add "cpu" to run them in Triton's interpreter.
KERNEL_DEVICES = {"cuda"}


def uses_kernels(device: torch.device) -> bool:
    return device.type in KERNEL_DEVICES


def with_kernel(empty: Callable[..., Any] | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function the reference of an op whose launcher has the same name in `<its module>_kernel`.

    The device of the first argument decides which runs. Kernel modules are imported on first use, so a CPU-only torch
    needs no Triton, and a kernel that cannot run raises: nothing falls back to the reference, `op.__wrapped__`.

    An op that a stage calls also needs `empty`, which takes the op's arguments and allocates its result without
    filling it. That is all that runs while the compiler traces the stage, so it must work with symbolic sizes.
    """

    def decorate(reference: Callable[P, R]) -> Callable[P, R]:
        @functools.cache
        def launcher() -> Callable[P, R]:
            return getattr(importlib.import_module(f"{reference.__module__}_kernel"), reference.__name__)

        @functools.wraps(reference)
        def op(*args: P.args, **kwargs: P.kwargs) -> R:
            if empty is not None and compat.tracing() and current.recording is None:
                return empty(*args, **kwargs)
            first: Any = args[0]
            device = first.device
            if device.type not in KERNEL_DEVICES:
                with without_autocast(device):
                    return reference(*args, **kwargs)
            if device.type == "cuda" and device.index != torch.cuda.current_device():
                with torch.cuda.device(device):
                    return launcher()(*args, **kwargs)
            return launcher()(*args, **kwargs)

        return op

    return decorate
