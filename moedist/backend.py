"""The one place that chooses between a Triton kernel and its plain-torch twin."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

# Device types whose tensors go to the kernels. The tests add "cpu" to run them in Triton's interpreter.
KERNEL_DEVICES = {"cuda"}


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else contextlib.nullcontext()


def with_kernel(twin: Callable[P, R]) -> Callable[P, R]:
    """Make `twin` the plain-torch side of an op whose launcher has the same name in `<its module>_kernel`.

    The device of the first argument decides. Kernel modules are imported on first use, so a CPU-only torch needs no
    Triton, and a kernel that cannot run raises: nothing falls back to the twin. `op.__wrapped__` is the twin.
    """

    @functools.cache
    def launcher() -> Callable[P, R]:
        return getattr(importlib.import_module(f"{twin.__module__}_kernel"), twin.__name__)

    @functools.wraps(twin)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        device = first.device
        if device.type not in KERNEL_DEVICES:
            with without_autocast(device):
                return twin(*args, **kwargs)
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return launcher()(*args, **kwargs)
        return launcher()(*args, **kwargs)

    return op
