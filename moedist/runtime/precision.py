"""Following autocast where the caller's dtype counts, and keeping it and TF32 out where they must not."""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor

_PRECISION_LOCK = threading.Lock()


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's dtype if it is on, and otherwise x's."""
    kind = "cuda" if x.is_cuda else x.device.type  # `x.device.type` is slow
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def in_compute_dtype(x: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Autocast would round our float32 products, and it refuses even to join tensors of the other 16-bit dtype."""
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else contextlib.nullcontext()


def float32_mm(a: Tensor, b: Tensor) -> Tensor:
    """a · b in true float32, even if the program allows TF32 or bf16 for float32 products.

    torch has only a setting for the whole process, which is changed for the length of the call.
    """
    settings: Any = torch.backends.cuda.matmul if a.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _PRECISION_LOCK:
        if (allowed := settings.fp32_precision) in ("none", "ieee"):
            return torch.mm(a, b)
        settings.fp32_precision = "ieee"
        try:
            return torch.mm(a, b)
        finally:
            settings.fp32_precision = "none"  # which inherits, as the program's setting may have done
            if settings.fp32_precision != allowed:
                settings.fp32_precision = allowed
