"""The trainer's settings: their dataclasses, and how they are read from Hydra's config and from files."""

from moedist.train.settings.model import ModelSettings
from moedist.train.settings.optimizer import OptimizerSettings
from moedist.train.settings.run import (
    BOOKKEEPING,
    BYTES,
    CheckpointSettings,
    DataSettings,
    ParallelSettings,
    Settings,
    SwitchSettings,
)

__all__ = [
    "BOOKKEEPING",
    "BYTES",
    "CheckpointSettings",
    "DataSettings",
    "ModelSettings",
    "OptimizerSettings",
    "ParallelSettings",
    "Settings",
    "SwitchSettings",
]
