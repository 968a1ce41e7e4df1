"""A run's checkpoints. A folder gets its name only when it is whole, and loses it before it is deleted."""

import json
import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from moedist.parallel import TrainingState
from moedist.runtime.disk import publish
from moedist.train import settings_file
from moedist.train.ranks import Ranks
from moedist.train.settings import CheckpointSettings, Settings
from moedist.train.stops import Stop

VERSION = 1
FOLDER, PROGRESS = "checkpoints", "progress.json"


@dataclass
class Progress:
    """What a run has done. `corpus_tokens` counts its training data; `losses` are those since the last record."""

    vocab_size: int
    corpus_tokens: int
    step: int = 0
    tokens: int = 0
    wire_bytes: int = 0
    losses: list[float] = field(default_factory=list)


def checkpoints_of(run: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    found = [path for path in (run / FOLDER).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_progress(path: Path) -> Progress:
    try:
        values = json.loads((path / PROGRESS).read_text())
        if (version := values.pop("version")) == VERSION:
            return Progress(**values)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path / PROGRESS} is damaged ({error}); resume= can name an earlier checkpoint") from None
    raise ValueError(f"{path} has the format version {version}, and this moedist reads {VERSION}; upgrade moedist")


def _collectively(action: Callable[[], object], problem: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            action()
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise Stop(f"{problem}: {type(cause).__name__}: {cause}") from None


def load(path: Path, state: TrainingState, ranks: Ranks) -> None:
    problem = f"{path} cannot be loaded, though resume= may name an earlier checkpoint"

    def check_index() -> None:
        try:
            dcp.FileSystemReader(path).read_metadata()
        except Exception as error:  # unpickling can raise anything
            raise ValueError(f"{problem}: {type(error).__name__}: {error}") from None

    ranks.each(check_index)
    _collectively(lambda: dcp.load({"run": state}, checkpoint_id=path), problem)


def save(run: Path, state: TrainingState, progress: Progress, settings: Settings, ranks: Ranks) -> Path:
    """Write a checkpoint of the current step, and return its folder. All ranks must call it."""
    path = run / FOLDER / f"step-{progress.step:06}"
    partial = path.with_suffix(".partial")

    def clear() -> None:
        for unfinished in path.parent.glob("step-*.partial"):
            shutil.rmtree(unfinished)

    def finish() -> None:
        (partial / settings_file.NAME).write_text(settings_file.as_yaml(settings), encoding="utf-8")
        (partial / PROGRESS).write_text(json.dumps({"version": VERSION, **asdict(progress)}) + "\n")
        publish((partial, path))

    ranks.first(clear)
    _collectively(lambda: dcp.save({"run": state}, checkpoint_id=partial), f"{path} cannot be saved")
    ranks.first(finish)
    return path


def prune(run: Path, settings: CheckpointSettings) -> None:
    for old in checkpoints_of(run)[: -settings.keep] if settings.enabled and settings.keep else []:
        shutil.rmtree(old.rename(old.with_suffix(".partial")))
