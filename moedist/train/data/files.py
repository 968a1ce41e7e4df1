"""The files that a corpus consists of."""

import glob
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

HELD_OUT_EVERY = 20
# Installed packages are not the standard library, and many distributions leave out its tests.
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def stdlib_files() -> tuple[list[Path], list[Path]]:
    """The built-in corpus: the files to train on, and those that are held out."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - SKIPPED_FOLDERS
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    files.sort()
    return [path for number, path in enumerate(files) if number % HELD_OUT_EVERY], files[::HELD_OUT_EVERY]


def _inside(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        if not entry.name.startswith("."):
            yield from _inside(entry)


def find_files(key: str, path: str) -> list[Path]:
    """Expand a file, a folder or a glob pattern. Folders are read in order of name, without hidden entries."""
    matches = [path] if os.path.lexists(path) else sorted(glob.glob(path, recursive=True))
    if not (found := [file for match in matches for file in _inside(Path(match))]):
        problem = "holds no files" if matches else "does not exist"
        raise ValueError(f"{key}={path} {problem}; give a file, a folder, or a pattern such as 'texts/**/*.txt'")
    return found
