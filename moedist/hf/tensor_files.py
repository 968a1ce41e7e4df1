"""`Files`: the tensors in a folder's safetensors files, with errors that name the tensor."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def weight_map(folder: Path) -> dict[str, str]:
    """Map each tensor's name to its file."""
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return dict.fromkeys(_header(folder / SAFE_WEIGHTS_NAME, "the weights"), SAFE_WEIGHTS_NAME)
    if (folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        index = read_json(folder / SAFE_WEIGHTS_INDEX_NAME)
        if "weight_map" not in index:
            raise ValueError(f"{folder / SAFE_WEIGHTS_INDEX_NAME} has no weight_map")
        return index["weight_map"]
    raise ValueError(f"{folder} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")


def _header(path: Path, content: str) -> dict[str, Any]:
    """Read a file's header. safetensors would refuse a truncated file too, but not say which tensor is cut."""
    if not path.is_file():
        raise ValueError(f"{path}, which holds {content}, is missing")
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, size)))
        except ValueError:
            raise ValueError(f"{path}, which holds {content}, is truncated or is no safetensors file") from None
    header.pop("__metadata__", None)
    ends = [(8 + length + entry["data_offsets"][1], name) for name, entry in header.items()]
    if cut := [(end, name) for end, name in ends if end > size]:
        raise ValueError(f"{min(cut)[1]} is truncated: {path} ends after {size} bytes")
    return header


class Files:
    """The tensors in a folder's safetensors files. Opening it reads only the headers."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._entries: dict[str, tuple[Any, dict[str, Any]]] = {}
        by_file: dict[str, list[str]] = {}
        for name, file in weight_map(folder).items():
            by_file.setdefault(file, []).append(name)
        for file, names in by_file.items():
            header = _header(folder / file, names[0])
            try:
                opened = safe_open(folder / file, "pt")
            except SafetensorError as error:
                raise ValueError(f"{folder / file}, which holds {names[0]}, is damaged: {error}") from None
            self._entries |= {name: (opened, header[name]) for name in names if name in header}

    def names(self) -> list[str]:
        return list(self._entries)

    def dtype(self, name: str) -> str:
        return self._entry(name)[1]["dtype"]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entry(name)[1]["shape"])

    def check(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> None:
        """Raise unless the tensor is there, with one of these dtypes and one of these shapes."""
        if self.dtype(name) not in dtypes or self.shape(name) not in map(tuple, shapes):
            raise ValueError(
                f"{name} in {self.folder} is {self.dtype(name)} {self.shape(name)}; "
                f"it must be {' or '.join(dtypes)} with the shape {tuple(shapes[0])}"
            )

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        file = self._entry(name)[0]
        return file.get_tensor(name) if rows is None else file.get_slice(name)[rows]

    def _entry(self, name: str) -> tuple[Any, dict[str, Any]]:
        if name not in self._entries:
            raise ValueError(f"{name} is missing from {self.folder}")
        return self._entries[name]
