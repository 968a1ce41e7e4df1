"""Finding a checkpoint's folder, on the disk or on the hub."""

import contextlib
import glob
import os
from pathlib import Path
from typing import Any

import huggingface_hub

from moedist.hf.checkpoint.staging import recovered, unchanged
from moedist.hf.checkpoint.tensor_files import listed_in

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


class Location:
    """A checkpoint's `folder`. One from the hub has its configs at first, and its weights after `fetch`."""

    def __init__(self, name_or_path: str | os.PathLike[str], subfolder: str, hub: dict[str, Any]):
        self._name, self._subfolder, self._hub = os.fspath(name_or_path), Path(subfolder), hub
        self._is_local = os.path.isdir(name_or_path)
        if self._is_local:
            self.folder = recovered(Path(name_or_path, subfolder))
        elif isinstance(name_or_path, os.PathLike) or self._name.startswith((".", "/", "~")):
            raise ValueError(f"{self._name} is not a folder")
        else:
            snapshot = self._download(["*.json"])
            self.folder = snapshot / subfolder
            self._hub = hub | {"revision": snapshot.name}  # the commit, in case the branch moves meanwhile
        if not (self.folder / "config.json").is_file():
            adapter = (self.folder / "adapter_config.json").exists()
            advice = "load its base model, and then the adapter with PEFT" if adapter else "it must be a checkpoint"
            raise ValueError(f"{self.folder} has no config.json; {advice}")

    def unchanged(self) -> contextlib.AbstractContextManager[None]:
        """Return a block that raises if a save replaces the checkpoint meanwhile. One from the hub cannot change."""
        return unchanged(self.folder) if self._is_local else contextlib.nullcontext()

    def fetch(self, candidates: list[str], extra: list[str]) -> None:
        """Download the first of `candidates` that exists, or the files that it lists, and any of `extra`."""
        for name in [] if self._is_local else candidates:
            path = self.folder / name
            listed = sorted(set(listed_in(path).values())) if name.endswith(".json") and path.exists() else [name]
            self._download([glob.escape(each) for each in (*listed, *extra)])
            if path.exists():
                return

    def _download(self, patterns: list[str]) -> Path:
        allowed = [(self._subfolder / pattern).as_posix() for pattern in patterns]
        return Path(str(huggingface_hub.snapshot_download(self._name, allow_patterns=allowed, **self._hub)))
