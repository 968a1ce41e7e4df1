"""The trainer: `torchrun --nproc-per-node N -m moedist.train [Hydra overrides]`, and `load_model` for its runs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moedist.train.loading import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    if name == "load_model":  # loaded lazily, since the package's other modules need much less of torch
        return importlib.import_module("moedist.train.loading").load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
