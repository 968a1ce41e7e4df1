"""The checksums of a checkpoint's files. Each check raises a `ValueError` that names the damaged file."""

import io
import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch.distributed.checkpoint as dcp

NAME, INDEX, SHARD_SUFFIX = "checksums.json", ".metadata", ".distcp"
Checksums = dict[str, dict[str, int]]  # {"__0_0.distcp": {"bytes": 1024, "crc32": 4021661486}}


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def measure(folder: Path, paths: Iterable[Path]) -> Checksums:
    return {str(path.relative_to(folder)): {"bytes": path.stat().st_size, "crc32": _crc32(path)} for path in paths}


def write(folder: Path, known: Checksums) -> None:
    """Write the checksums of all files in the folder, reading only those that are not `known` yet."""
    rest = [path for path in folder.rglob("*") if path.is_file() and str(path.relative_to(folder)) not in known]
    (folder / NAME).write_text(json.dumps(known | measure(folder, rest), indent=1) + "\n")


def _read(folder: Path) -> dict[str, tuple[int, int]]:
    try:
        listed = json.loads((folder / NAME).read_bytes())
        return {name: (int(entry["bytes"]), int(entry["crc32"])) for name, entry in listed.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{NAME} is not a list of checksums") from None


def check(folder: Path, share: slice) -> None:
    """Compare the folder with its checksums. `share` picks the shards to read. Rank 0's has the other files too."""
    listed = _read(folder)
    if INDEX not in listed:
        raise ValueError(f"{NAME} does not list {INDEX}")
    shards = [name for name in listed if name.endswith(SHARD_SUFFIX)]
    others = [] if share.start else [name for name in listed if not name.endswith(SHARD_SUFFIX)]
    for name in others + shards[share]:
        size, crc32 = listed[name]
        if (found := (folder / name).stat().st_size) != size:
            raise ValueError(f"{name} has {found:,} bytes, and was saved with {size:,}")
        if _crc32(folder / name) != crc32:
            raise ValueError(f"{name} does not match its checksum in {NAME}")


def check_archives(folder: Path, share: slice) -> None:
    """Check shards that have no list of checksums. torch saves each value as a ZIP archive, with CRCs of its own."""
    places = defaultdict(list)
    try:
        for place in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
            places[place.relative_path].append((place.offset, place.length))
    except OSError:
        raise
    except Exception as error:  # unpickling can raise anything
        raise ValueError(f"{INDEX} cannot be read ({type(error).__name__}: {error})") from None
    for name in sorted(places)[share]:
        with (folder / name).open("rb") as file:
            for offset, length in sorted(places[name]):
                file.seek(offset)
                if len(archive := file.read(length)) < length or not _is_whole(archive):
                    raise ValueError(f"{name} is cut short or changed, in the value at byte {offset:,}")


def _is_whole(archive: bytes) -> bool:
    try:
        return zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
    except Exception:  # a damaged header can make zipfile raise many kinds
        return False
