"""`Files`: the tensors in a checkpoint's files, with errors that name the tensor."""

import copy
import json
import pickle
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

# Dtypes go by the names that safetensors gives them.
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
DTYPES = FLOATS | FP8 | {"F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8}
DTYPES |= {"I16": torch.int16, "I32": torch.int32, "I64": torch.int64}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; it must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def entry_files(variant: str | None = None) -> list[str]:
    """Name the files that may hold a checkpoint's weights or index, in the order in which transformers tries them."""
    names = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
    return [f".{variant}.".join(name.rsplit(".", 1)) if variant else name for name in names]


def listed_in(index: Path) -> dict[str, str]:
    """Map each tensor's name to its file, as an index does."""
    listed = read_json(index).get("weight_map")
    if not (isinstance(listed, dict) and listed and all(isinstance(file, str) for file in listed.values())):
        raise ValueError(f"{index} has no weight_map from tensors to files; load a whole copy of the checkpoint")
    return listed


def weight_map(folder: Path) -> dict[str, str]:
    """Map each tensor's name to its file."""
    files = Files(folder)
    return {name: files.file(name) for name in files.names()}


def _header(path: Path, content: str) -> dict[str, Any]:
    """Read a file's header. safetensors would refuse a truncated file too, but not say which tensor is cut."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, size)))
        except ValueError:
            raise ValueError(f"{path}, which holds {content}, is truncated or is no safetensors file") from None
    if not isinstance(header, dict):
        raise ValueError(f"{path}, which holds {content}, is no safetensors file")
    header.pop("__metadata__", None)
    ends = [(8 + length + entry["data_offsets"][1], name) for name, entry in header.items()]
    if cut := [(end, name) for end, name in ends if end > size]:
        raise ValueError(f"{min(cut)[1]} is truncated: {path} ends after {size} bytes")
    return header


class _Entry(NamedTuple):
    """A stored tensor. Its `content` is an open safetensors file, or the tensor itself."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    content: Any


def _open(folder: Path, file: str, content: str) -> dict[str, _Entry]:
    path = folder / file
    if not path.is_file():
        raise ValueError(f"{path}, which holds {content}, is missing")
    try:
        if path.suffix != ".safetensors":
            named = {dtype: name for name, dtype in DTYPES.items()}
            return {
                name: _Entry(file, named.get(value.dtype, str(value.dtype)), tuple(value.shape), value)
                for name, value in load_state_dict(path).items()
            }
        header, opened = _header(path, content), safe_open(path, "pt")
    except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path}, which holds {content}, is damaged: {error}") from None
    entries = {name: _Entry(file, each["dtype"], tuple(each["shape"]), opened) for name, each in header.items()}
    for name in [name for name, entry in entries.items() if entry.dtype == "F4"]:  # two codes a byte, as others' U8
        codes = opened.get_tensor(name).view(torch.uint8)
        entries[name] = _Entry(file, "U8", tuple(codes.shape), codes)
    return entries


class Files:
    """The tensors of the checkpoint in a folder. Opening it reads only the headers, and maps the files into memory.

    candidates: the names that the weights' file or their index may have.
    extra: further files, which count if they exist.
    """

    def __init__(self, folder: Path, candidates: Sequence[str] = tuple(entry_files()), extra: Iterable[str] = ()):
        self.folder = folder
        first = next((name for name in candidates if (folder / name).exists()), None)
        if first is None:
            raise ValueError(f"{folder} has no weights; it must have one of {', '.join(candidates)}")
        listed = listed_in(folder / first) if first.endswith(".json") else {}
        contents = {file: name for name, file in reversed(listed.items())} if listed else {first: "the weights"}
        contents |= {file: "weights" for file in extra if (folder / file).exists()}
        self._entries: dict[str, _Entry] = {}
        for file, content in sorted(contents.items()):
            for name, entry in _open(folder, file, content).items():
                if name not in self._entries or listed.get(name) == file:  # of two copies, the index's counts
                    self._entries[name] = entry

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        return list(self._entries)

    def file(self, name: str) -> str:
        return self._entry(name).file

    def dtype(self, name: str) -> str:
        return self._entry(name).dtype

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def describe(self, name: str) -> str:
        return f"{name} in {self.folder} is {self.dtype(name)} {self.shape(name)}"

    def check(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> None:
        """Raise unless the tensor is there, with one of these dtypes and one of these shapes."""
        if self.dtype(name) not in dtypes or self.shape(name) not in map(tuple, shapes):
            raise ValueError(
                f"{self.describe(name)}; it must be {' or '.join(dtypes)} with the shape {tuple(shapes[0])}"
            )

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        _, dtype, _, content = self._entry(name)
        if isinstance(content, Tensor):
            return (content if rows is None else content[rows]).view(DTYPES.get(dtype, content.dtype))
        return content.get_tensor(name) if rows is None else content.get_slice(name)[rows]

    def only(self, names: Iterable[str]) -> "Files":
        """Return only these tensors, in a form that can be copied and pickled and that outlasts their files."""
        some = copy.copy(self)
        some._entries = {}
        for name in names:
            value = self.read(name)
            content = value.view(torch.uint8) if value.itemsize == 1 else value  # pickle cannot restore FP8
            some._entries[name] = self._entry(name)._replace(content=content)
        return some

    def missing(self, name: str) -> ValueError:
        advice = "load a whole copy of the checkpoint"
        if nested := next((each for each in self._entries if each.endswith(f".{name}")), None):
            advice += f". If it is {nested}, omit model_class, or pass a key_mapping that removes the prefix"
        return ValueError(f"{name} is missing from {self.folder}; {advice}")

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise self.missing(name)
        return self._entries[name]
