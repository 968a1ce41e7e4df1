"""Replacing the checkpoint in a folder, all at once or not at all."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from moedist.runtime.disk import publish

# What belongs to a checkpoint, and so must not outlive it.
CHECKPOINT_FILES = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?|hf_quant_config\.json"
)
STAGING, BACKUP = ".moedist-new-", ".moedist-old-"


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then take the place of the checkpoint in `folder`. Other files stay.

    Only renames touch `folder`, after all is on the disk, and an error among them undoes them. The old weights go
    first and the index comes last, so even a crash there leaves no mixture that loads; it leaves both sets of files.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"directory={str(folder)!r} is a file; it must be a folder, or not exist yet")
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} holds a PEFT adapter, which a load would add to these weights; use another folder")
    made = not folder.exists()
    staging = folder / f"{STAGING}{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        _move_in(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if made and not any(folder.iterdir()):
            folder.rmdir()


def _move_in(staging: Path, folder: Path) -> None:
    new = sorted((path.name for path in staging.iterdir()), key=_opens_the_weights)
    old = [path.name for path in folder.iterdir() if path.name in new or CHECKPOINT_FILES.fullmatch(path.name)]
    backup = folder / staging.name.replace(STAGING, BACKUP)
    moves = [(folder / name, backup / name) for name in sorted(old, key=_opens_the_weights, reverse=True)]
    moves += [(staging / name, folder / name) for name in new]
    backup.mkdir()
    try:
        publish(*moves)
    except BaseException:
        if not any(backup.iterdir()):
            backup.rmdir()
        raise
    for path in (*folder.glob(f"{BACKUP}*"), *folder.glob(f"{STAGING}*")):  # also what a killed save left
        shutil.rmtree(path, ignore_errors=True)


def _opens_the_weights(name: str) -> bool:
    return name.endswith(".index.json") or name in ("model.safetensors", "pytorch_model.bin")
