"""`BlockSums`: a token cache's checksums, one for each block, so that a read checks only what it touches."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from moedist.runtime.disk import drafting

BLOCK = 2**14  # bytes
WHOLE_UP_TO, SAMPLED = 2**14, 2**10  # blocks. A start reads a file of up to 256 MiB whole, and samples a larger one


def _seal(sums: np.ndarray, size: int) -> int:
    """Checksum the checksums together with the file's size."""
    return zlib.crc32(sums.tobytes() + size.to_bytes(8, "little"))


@dataclass(frozen=True, eq=False)
class BlockSums:
    """The CRC-32 of each block of `path`. They lie beside it as little-endian uint32, followed by their seal."""

    path: Path
    sums: np.ndarray

    @staticmethod
    def file_of(path: Path) -> Path:
        return path.with_suffix(".crc")

    @classmethod
    def write(cls, path: Path, content: Path) -> Self:
        """Write the checksums for `path`, which is still under the name `content`."""
        with content.open("rb") as file:
            sums = np.fromiter(map(zlib.crc32, iter(lambda: file.read(BLOCK), b"")), "<u4")
        with drafting(cls.file_of(path)) as draft:
            draft.write_bytes(sums.tobytes() + _seal(sums, content.stat().st_size).to_bytes(4, "little"))
        return cls(path, sums)

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """Check a file's size and its blocks, or a sample of them. Return None if it is missing or damaged."""
        try:
            stored = cls.file_of(path).read_bytes()
            with path.open("rb") as file:
                table = np.frombuffer(stored, "<u4", len(stored) // 4)
                if not len(table) or table[-1] != _seal(table[:-1], path.stat().st_size):
                    return None
                found, count = cls(path, table[:-1]), len(table) - 1
                blocks = range(count) if count <= WHOLE_UP_TO else np.linspace(0, count - 1, SAMPLED, dtype=int)
                return found if all(found._block(file, number) is not None for number in blocks) else None
        except FileNotFoundError:
            return None

    def _block(self, file: BinaryIO, number: int) -> bytes | None:
        file.seek(number * BLOCK)
        block = file.read(BLOCK)
        return block if zlib.crc32(block) == self.sums[number] else None

    def read(self, offset: int, size: int) -> bytes:
        """Read bytes of the file. Damage raises, and removes the checksums, so that the next start remakes the file."""
        blocks = []
        with self.path.open("rb") as file:
            for number in range(offset // BLOCK, -(-(offset + size) // BLOCK)):
                if (block := self._block(file, number)) is None:
                    problem = f"the token cache {self.path} is damaged near byte {number * BLOCK:,}"
                    raise ValueError(f"{problem}; {self._drop()}")
                blocks.append(block)
        return b"".join(blocks)[offset % BLOCK :][:size]

    def _drop(self) -> str:
        try:
            self.file_of(self.path).unlink(missing_ok=True)
        except OSError:
            return "delete it, or set another data.cache, and resume the run"
        return "resume the run, which makes it anew"
