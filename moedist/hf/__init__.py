"""Training the MoE models of transformers with moedist's experts, and their quantized checkpoints.

The entry points are `convert` in conversion.py, `from_pretrained` in load.py, `save_pretrained` in save.py and the
trainers in trainer.py. Each subpackage says what it holds. patches.py lists the methods of PEFT and transformers
that we wrap for adapters and shards.
"""

import importlib.util
from typing import Any

if importlib.util.find_spec("transformers") is None:
    raise ImportError("moedist.hf needs transformers; install moedist with its extra `hf`")

from moedist.hf import selection
from moedist.hf.adapters.loading import load_adapters
from moedist.hf.adapters.saving import save_adapters
from moedist.hf.adapters.unloading import merge_and_unload
from moedist.hf.conversion import Conversion, convert
from moedist.hf.export.calibration import InputRange, calibrate
from moedist.hf.load import from_pretrained
from moedist.hf.save import save_pretrained

selection.install()

__all__ = [
    "Conversion",
    "InputRange",
    "Trainer",
    "TrainerMixin",
    "calibrate",
    "convert",
    "from_pretrained",
    "load_adapters",
    "merge_and_unload",
    "save_adapters",
    "save_pretrained",
]


def __getattr__(name: str) -> Any:
    if name in ("Trainer", "TrainerMixin"):  # loaded lazily, since transformers' Trainer takes seconds to import
        return getattr(importlib.import_module("moedist.hf.trainer"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
