"""Replacing the checkpoint in a folder, so that an error or a kill at any point leaves one whole checkpoint.

A save holds the folder's lock, writes to STAGING + id, and only then makes BACKUP + id. It moves the old files there,
the index first, and its own into the folder, the index last. So a folder with an index is whole, and otherwise a
staging folder that has a backup holds all that is still missing.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moedist.hf.checkpoint.labels import MODELOPT_FILE
from moedist.hf.checkpoint.tensor_files import read_json
from moedist.runtime.disk import publish

# What belongs to a checkpoint, and so must not outlive it.
CHECKPOINT_FILES = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?|hf_quant_config\.json"
)
STAGING, BACKUP, LOCK = ".moedist-new-", ".moedist-old-", ".moedist-lock"


def recovered(folder: Path) -> Path:
    """Return `folder`, after finishing a save that was killed while it moved its files in. A load calls this first.

    If that save is alive, this waits for it. A folder that needs nothing is only read.
    """
    if any(folder.glob(f"{BACKUP}*")) and not _is_whole(folder):
        try:
            with FileLock(folder / LOCK):
                _recover(folder)
        except OSError as error:
            raise ValueError(
                f"a save into {folder} was killed, and its files could not be moved into place ({error}); "
                "copy the folder with its hidden files to where you can write, and load that"
            ) from error
    return folder


@contextlib.contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Raise if a save replaces the checkpoint during the block, which may then have read a part of each."""

    def identity() -> list[tuple[int, int]]:
        paths = (folder / name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
        return [(status.st_ino, status.st_mtime_ns) for status in map(os.stat, filter(Path.exists, paths))]

    before = identity()
    try:
        yield
    finally:
        if identity() != before:
            raise RuntimeError(f"a save replaced the checkpoint in {folder} while it was read; load it again")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then take the place of the checkpoint in `folder`. Other files stay.

    It waits for any other save into `folder`. An error leaves the old checkpoint.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"directory={str(folder)!r} is a file; it must be a folder, or not exist yet")
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} holds a PEFT adapter, which a load would add to these weights; use another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        _recover(folder)
        if _is_whole(folder) or not any(folder.glob(f"{BACKUP}*")):
            _sweep(folder)  # now, since the new files may need the room
        staging = _new_staging(folder)
        backup = _backup_of(staging)
        staging.mkdir()
        try:
            yield staging
            backup.mkdir()
            _move_in(staging)
        except BaseException:
            if not any(backup.glob("*")):  # or else the renames were not undone, and a recovery needs both folders
                shutil.rmtree(backup, ignore_errors=True)
                shutil.rmtree(staging, ignore_errors=True)
            raise
        _sweep(folder)


def _new_staging(folder: Path) -> Path:
    return folder / f"{STAGING}{uuid.uuid4().hex[:8]}"


def _backup_of(staging: Path) -> Path:
    return staging.with_name(staging.name.replace(STAGING, BACKUP))


def _recover(folder: Path) -> None:
    """Finish the last save that was killed among its renames. If its new files are gone, bring its old ones back."""
    if _is_whole(folder):
        return
    for backup in sorted(folder.glob(f"{BACKUP}*"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        staging = backup.with_name(backup.name.replace(BACKUP, STAGING))
        if not staging.exists() and _is_whole(backup, folder):
            staging = _new_staging(folder)
            _backup_of(staging).mkdir()
            publish((backup, staging))
        if _is_whole(staging, folder):
            _move_in(staging)
            _sweep(folder)
            return


def _move_in(staging: Path) -> None:
    """Move the old checkpoint to the backup and the new one into its place, from wherever an earlier try stopped."""
    folder, backup = staging.parent, _backup_of(staging)
    new = sorted((path.name for path in staging.iterdir()), key=_opens_the_weights)
    own = _weight_files(staging)
    quantization = read_json((staging if CONFIG_NAME in new else folder) / CONFIG_NAME).get("quantization_config") or {}
    own |= {MODELOPT_FILE} if quantization.get("quant_method") == "modelopt" else set()
    present = sorted((path.name for path in folder.iterdir()), key=_opens_the_weights, reverse=True)
    old = [name for name in present if name in new or (CHECKPOINT_FILES.fullmatch(name) and name not in own)]
    publish(*((folder / name, backup / name) for name in old), *((staging / name, folder / name) for name in new))


def _sweep(folder: Path) -> None:
    """Delete the hidden folders. Backups go first, so that the rest of one is never taken for a checkpoint."""
    for path in (*folder.glob(f"{BACKUP}*"), *folder.glob(f"{STAGING}*")):
        shutil.rmtree(path, ignore_errors=True)


def _weight_files(folder: Path) -> set[str]:
    """Name the safetensors files of the checkpoint whose index, or only file, is in `folder`."""
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return {SAFE_WEIGHTS_NAME}
    with contextlib.suppress(FileNotFoundError, ValueError):  # a killed save may have written half an index
        return set(read_json(folder / SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values())
    return set()


def _is_whole(folder: Path, *others: Path) -> bool:
    """Tell whether `folder` has a checkpoint's index, and the rest of it is there or in one of `others`."""
    names = _weight_files(folder)
    return bool(names) and all(any((at / name).exists() for at in (folder, *others)) for name in (*names, CONFIG_NAME))


def _opens_the_weights(name: str) -> bool:
    return name.endswith(".index.json") or name in ("model.safetensors", "pytorch_model.bin")
