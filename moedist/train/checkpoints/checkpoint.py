"""A run's checkpoints. A folder gets its name only when it is whole, and loses it before it is deleted."""

import itertools
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from moedist.parallel import TrainingState
from moedist.runtime.disk import publish
from moedist.train.checkpoints import checksums
from moedist.train.ranks import Ranks
from moedist.train.settings import CheckpointSettings, Settings, settings_file
from moedist.train.stops import Stop

VERSION = 2  # version 1 has no list of checksums, and no fingerprint of the data
FOLDER, PROGRESS = "checkpoints", "progress.json"
ALONE = Ranks(0, 1, torch.device("cpu"))  # one process, which needs no process group


@dataclass
class Progress:
    """What a run has done. `corpus_tokens` counts its training data; `losses` are those since the last record."""

    vocab_size: int
    corpus_tokens: int
    step: int = 0
    tokens: int = 0
    wire_bytes: int = 0
    losses: list[float] = field(default_factory=list)
    corpus_fingerprint: str | None = None
    aux_losses: list[float] = field(default_factory=list)  # as `losses`, of a transformers model's own
    moved_bias: bool = False  # whether any step has updated the bias of a router that is not moedist's
    base_fingerprint: str | None = None  # of what the checkpoint leaves to a transformers model's files


def checkpoints_of(run: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    found = [path for path in (run / FOLDER).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def is_checkpoint(folder: Path) -> bool:
    """Tell a checkpoint, even one that has lost a file, from a run's directory."""
    return any((folder / name).exists() for name in (PROGRESS, checksums.NAME, checksums.INDEX))


def _read_progress(path: Path) -> tuple[int, Progress | None]:
    """Return the format version, and the progress unless that version is a later one."""
    try:
        values = json.loads((path / PROGRESS).read_bytes())
        version = values.pop("version")
        return version, None if version > VERSION else Progress(**values)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{PROGRESS} cannot be read ({error})") from None


def read_progress(path: Path) -> Progress:
    try:
        version, progress = _read_progress(path)
    except (OSError, ValueError) as error:
        raise ValueError(_damaged(path, error)) from None
    if progress is None:
        raise ValueError(f"{path} has the format version {version}, and this moedist reads {VERSION}; upgrade moedist")
    return progress


def _damaged(path: Path, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        return f"{path} is damaged: {Path(error.filename).name} {problem}"
    return f"{path} is damaged: {error}"


def find_damage(path: Path, ranks: Ranks = ALONE, shards: bool = True) -> str | None:
    """Say how a checkpoint is damaged, or return None if it is whole. All ranks call it, and split the reading."""
    share, problem = slice(ranks.rank, None if shards else 0, ranks.count), None
    try:
        if (path / checksums.NAME).exists() or (version := _read_progress(path)[0]) == VERSION:
            checksums.check(path, share)
        elif version == 1:
            settings_file.read_settings(path)
            if "tensorboard" not in settings_file.read_values(path / settings_file.NAME):  # that version's last key
                raise ValueError(f"{settings_file.NAME} is cut short")
            checksums.check_archives(path, share)
    except (OSError, ValueError) as error:
        problem = _damaged(path, error)
    return next(filter(None, ranks.gather(problem)), None)


def last_whole(paths: Iterable[Path], ranks: Ranks = ALONE) -> Path | None:
    """Return the last of these checkpoints that is not damaged. All ranks must call it, with the same paths."""
    return next((path for path in reversed(list(paths)) if not find_damage(path, ranks)), None)


def siblings(path: Path) -> list[Path]:
    """List the other checkpoints of the run that this one belongs to, oldest first."""
    return [each for each in checkpoints_of(path.parent.parent) if each != path] if path.parent.name == FOLDER else []


def verify(path: Path) -> None:
    """Check a checkpoint on one process. If it is damaged, raise a `ValueError` that names its run's last whole one."""
    if problem := find_damage(path):
        whole = last_whole(siblings(path.absolute()))
        raise ValueError(f"{problem}; " + (f"the last whole checkpoint is {whole}" if whole else "no other is whole"))
    read_progress(path)  # refuses a later format


def _collectively(action: Callable[[], object], problem: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            action()
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise Stop(f"{problem}: {type(cause).__name__}: {cause}") from None


def load(path: Path, state: TrainingState, ranks: Ranks) -> None:
    """Load a checkpoint in which `find_damage` has found nothing. All ranks must call it."""
    problem = f"{path} cannot be loaded, though resume= may name an earlier checkpoint"
    _collectively(lambda: dcp.load({"run": state}, checkpoint_id=path), problem)


def save(run: Path, state: TrainingState, progress: Progress, settings: Settings, ranks: Ranks) -> Path:
    """Write a checkpoint of the current step, and return its folder. All ranks must call it."""
    path = run / FOLDER / f"step-{progress.step:06}"
    partial = path.with_suffix(".partial")

    def clear() -> None:
        for unfinished in path.parent.glob("step-*.partial"):
            shutil.rmtree(unfinished)

    def finish(shards: checksums.Checksums) -> None:
        (partial / settings_file.NAME).write_text(settings_file.as_yaml(settings), encoding="utf-8")
        (partial / PROGRESS).write_text(json.dumps({"version": VERSION, **asdict(progress)}) + "\n")
        checksums.write(partial, shards)
        publish((partial, path))

    ranks.first(clear)
    _collectively(lambda: dcp.save({"run": state}, checkpoint_id=partial), f"{path} cannot be saved")
    own = ranks.each(lambda: checksums.measure(partial, partial.glob(f"__{ranks.rank}_*{checksums.SHARD_SUFFIX}")))
    shards = {name: entry for each in ranks.gather(own) for name, entry in each.items()}
    ranks.first(lambda: finish(shards))
    return path


def prune(run: Path, settings: CheckpointSettings, ranks: Ranks = ALONE) -> None:
    """Delete all but the newest `keep` checkpoints, and none without a whole one after it. All ranks must call it."""
    found, keep = ranks.first(lambda: checkpoints_of(run)), settings.keep
    if not settings.enabled or not keep or len(found) <= keep:
        return
    while found[1:] and (problem := find_damage(found[-1], ranks)):
        ranks.say(f"{problem}; it does not count towards checkpoint.keep")
        found.pop()

    def delete() -> None:
        for old in found[:-keep]:
            shutil.rmtree(old.rename(old.with_suffix(".partial")))

    ranks.first(delete)


def set_aside(damaged: Iterable[Path], ranks: Ranks) -> None:
    """Give damaged checkpoints names under which they are never loaded, replaced or deleted. All ranks must call it."""

    def rename() -> None:
        for path in damaged:
            suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
            free = next(name for name in map(path.with_suffix, suffixes) if not name.exists())
            ranks.say(f"keeping the damaged {path.name} as {path.rename(free)}")

    ranks.first(rename)
