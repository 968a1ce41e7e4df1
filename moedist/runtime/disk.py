"""Where our files and caches are, and writing that survives a crash: write under another name, sync, and rename."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def shipped_folder(name: str) -> Path:
    """csrc/ or configs/, which a wheel has inside the package and a clone beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moedist")


def _sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(*moves: tuple[Path, Path]) -> None:
    """Rename each (source, target), in order, once every source is on the disk. An error undoes the earlier renames."""
    for source, _ in moves:
        for path in (*source.rglob("*"), source) if source.is_dir() else (source,):
            if not path.is_symlink():
                _sync(path)
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            os.rename(source, target)
            undo.callback(os.rename, target, source)
        undo.pop_all()
    for folder in {target.parent for _, target in moves}:
        _sync(folder)


@contextlib.contextmanager
def drafting(path: Path, suffix: str = ".partial") -> Iterator[Path]:
    """Yield a name to write to, and give the file the name `path` at the end. A crash leaves the old file or the new.

    Writers that hold no lock need a `suffix` each.
    """
    draft = path.with_name(path.name + suffix)
    try:
        yield draft
        publish((draft, path))
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8")
