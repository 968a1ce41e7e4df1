"""`Sources`: the files that the settings name, the format of each, and the settings that none would read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from moedist.train.data.files import find_files, stdlib_files
from moedist.train.settings import DataSettings

SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".npy": "npy",
    ".bin": "bin",
}
NAMES = {"text": "plain text", "jsonl": "JSON Lines", "parquet": "Parquet", "npy": "NumPy ids", "bin": "raw ids"}
TOKEN_FORMATS = {"npy", "bin"}
# What the Hugging Face Hub, the datasets library and Spark leave beside a dataset's shards.
METADATA = re.compile(r"(readme|licen[sc]e)(\.md|\.txt)?|dataset_infos?\.json|_success|_(common_)?metadata", re.I)
TRAINING_SPLIT = re.compile(r"(^|[-_/])train[-_./]")
HELD_OUT_SPLIT = re.compile(r"(^|[-_/])(test|validation|valid|val|dev)[-_./]")


def format_of(path: Path, settings: DataSettings) -> str:
    """Return a file's format. `data.format` beats its suffix, but for the two that cannot stand for anything else."""
    by_suffix = SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")
    return by_suffix if by_suffix in ("parquet", "npy") else settings.format or by_suffix


def _data_files(key: str, entry: str, settings: DataSettings) -> list[Path]:
    """Expand one entry of a path. Where it is a dataset's shards, leave out the files that describe them."""
    found = find_files(key, entry)
    shards = [path for path in found if not METADATA.fullmatch(path.name)]
    parquet = [path for path in shards if format_of(path, settings) == "parquet"]
    if parquet and (stray := [path for path in shards if format_of(path, settings) == "text"]):
        raise ValueError(
            f"{key}={entry} holds Parquet files and {stray[0]}, which would be read as plain text; "
            "give a pattern such as 'FOLDER/**/*.parquet', and list any other files beside it"
        )
    return shards if parquet or (shards and settings.format not in (None, "text")) else found


def _files(key: str, entries: Sequence[str] | None, settings: DataSettings) -> list[Path]:
    return list(dict.fromkeys(path for entry in entries or () for path in _data_files(key, entry, settings)))


def _check_splits(folder: Path, files: Sequence[Path], settings: DataSettings) -> None:
    """Refuse to train on a Parquet dataset's test split only because it lies in the same folder."""
    shards = (path for path in files if format_of(path, settings) == "parquet" and path.is_relative_to(folder))
    names = [str(path.relative_to(folder)) for path in shards]
    held_out = [name for name in names if HELD_OUT_SPLIT.search(name) and not TRAINING_SPLIT.search(name)]
    if held_out and any(map(TRAINING_SPLIT.search, names)):
        raise ValueError(
            f"data.path={folder} holds a training split and {held_out[0]}, which would be trained on too; "
            "name the files to train on by a pattern such as 'FOLDER/**/train-*', or the others in data.validation_path"
        )


@dataclass(frozen=True)
class Sources:
    """The files of `data.path` and `data.validation_path`. Without the first, `training` is the built-in corpus."""

    settings: DataSettings
    training: list[Path]
    validation: list[Path]

    @classmethod
    def find(cls, settings: DataSettings) -> Self:
        validation = _files("data.validation_path", settings.validation_path, settings)
        if settings.path is None:
            training, held_out = stdlib_files()
            return cls(settings, training, validation or held_out)
        excluded = {path.resolve() for path in validation}
        training = [path for path in _files("data.path", settings.path, settings) if path.resolve() not in excluded]
        if not training:
            raise ValueError("data.validation_path holds all files of data.path, and leaves none to train on")
        for entry in settings.path:
            _check_splits(Path(entry), training, settings)
        return cls(settings, training, validation)

    @property
    def parts(self) -> list[tuple[list[Path], DataSettings]]:
        """The training files and any validation files, each with the settings that they are read by."""
        settings, built_in = self.settings, replace(self.settings, format=None, encoding=None, skip_empty=True)
        training = self.training, settings if settings.path else built_in
        validation = self.validation, settings if settings.validation_path else built_in
        return [training, validation] if self.validation else [training]

    @property
    def formats(self) -> set[str]:
        """The formats of the user's own files."""
        return {format_of(path, reading) for files, reading in self.parts if reading is self.settings for path in files}

    def notes(self) -> Iterator[str]:
        """Say which of the user's values nothing reads, and whether a dataset's description is taken for data."""
        settings, formats = self.settings, self.formats
        tokenizes = settings.path is None or bool(formats - TOKEN_FORMATS)
        keys = {
            "format": (settings.format in formats, "no file of data.path or data.validation_path is read as it"),
            "text_key": (formats & {"jsonl", "parquet"}, "no file is read as JSON Lines or Parquet (see data.format)"),
            "encoding": (formats & {"text", "jsonl"}, "no file of yours is read as plain text or JSON Lines"),
            "token_dtype": ("bin" in formats, "no file is read as raw ids, and a .npy file has its own dtype"),
            "cache": (tokenizes, "token files are read in place"),
            "validation_fraction": (settings.path and not self.validation, "whole files are held out here"),
        }
        for key, (is_read, reason) in keys.items():
            if not is_read and (value := getattr(settings, key)) != getattr(DataSettings, key):
                yield f"data.{key}={value} has no effect, since {reason}"
        files = [*(self.training if settings.path else ()), *(self.validation if settings.validation_path else ())]
        named = {*(settings.path or ()), *(settings.validation_path or ())}
        cards = [path for path in files if METADATA.fullmatch(path.name) and str(path) not in named]
        if cards and "jsonl" in formats:
            yield f"{cards[0]} is read as data, like the JSON Lines files; data.format=jsonl leaves it out"


def describe(files: Sequence[Path], settings: DataSettings) -> str:
    """Say how files are read, as in "2 files as JSON Lines (key 'text', cp1252)"."""
    by_format = defaultdict(list)
    for path in files:
        by_format[format_of(path, settings)].append(path)
    encoding, parts = settings.encoding or "UTF-8/16/32", []
    for format, paths in by_format.items():
        suffixes = sorted({Path(path.name.removesuffix(".gz")).suffix or "no suffix" for path in paths})
        details = {
            "text": f" ({' '.join(suffixes[:4])}{' …' * (len(suffixes) > 4)}, {encoding})",
            "jsonl": f" (key {settings.text_key!r}, {encoding})",
            "parquet": f" (column {settings.text_key!r})",
            "bin": f" ({settings.token_dtype})",
        }
        parts.append(f"{len(paths):,} file{'s' * (len(paths) > 1)} as {NAMES[format]}{details.get(format, '')}")
    return " and ".join(parts)
