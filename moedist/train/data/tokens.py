"""Token files, which are memory-mapped, and the windows that are cut from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moedist.train.data.blocks import BlockSums

SAMPLE = 256
# In tokens: what a fingerprint reads of all token files together, of one file at least, and at one place.
FINGERPRINTED, PER_FILE, PER_PLACE = 2**26, 2**12, 2**16


@dataclass(frozen=True)
class Span:
    """A run of `length` tokens in a file, from token `start` on. `header` counts the bytes before the file's tokens."""

    path: Path
    dtype: np.dtype
    header: int
    start: int
    length: int
    sums: BlockSums | None = None  # of a cache. The user's token files have none

    def read(self, start: int, count: int) -> np.ndarray:
        """Read tokens as int64. Each read opens the file anew, so that the process keeps no page and no descriptor."""
        offset = self.header + (self.start + start) * self.dtype.itemsize
        if self.sums:
            return np.frombuffer(self.sums.read(offset, count * self.dtype.itemsize), self.dtype).astype(np.int64)
        return np.array(np.memmap(self.path, self.dtype, "r", offset, (count,)), np.int64)

    def largest(self) -> int:
        """Read all tokens, a part at a time, and return the largest."""
        starts = range(0, self.length, PER_PLACE)
        return max(int(self.read(start, min(PER_PLACE, self.length - start)).max()) for start in starts)

    def checked(self, start: int, count: int, vocab_size: int) -> np.ndarray:
        tokens = self.read(start, count)
        if len(wrong := np.flatnonzero((tokens < 0) | (tokens >= vocab_size))):
            raise ValueError(
                f"{self.path}, token {self.start + start + wrong[0]}: {tokens[wrong[0]]} is outside the vocabulary of "
                f"{vocab_size}; check data.tokenizer, data.vocab_size and data.token_dtype, "
                "and that a .bin has no header"
            )
        return tokens

    def check_start(self, vocab_size: int) -> None:
        """Check the first tokens, where a header or wrong dtype mostly shows. Too narrow a dtype zeroes every other."""
        tokens = self.checked(0, min(self.length, SAMPLE), vocab_size) if self.length else np.zeros(0)
        if not self.header and len(tokens) == SAMPLE and tokens[::2].any() and not tokens[1::2].any():
            raise ValueError(f"{self.path} has 0 for every other {self.dtype} token; set a wider data.token_dtype")


def raw_span(path: Path, dtype: np.dtype) -> Span:
    count, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise ValueError(f"{path} is no whole number of {dtype} tokens; check data.token_dtype")
    return Span(path, dtype, 0, 0, count)


def open_tokens(path: Path, format: str, dtype: str | None) -> Span:
    """Open a .bin or .npy token file. `dtype` is for a .bin, since a .npy file has its own."""
    if path.suffix.lower() == ".gz":
        raise ValueError(f"{path} is gzipped, and token files are read in place; unpack it")
    if format == "bin":
        if dtype is None:
            raise ValueError(f"{path} does not say how wide its tokens are; set data.token_dtype, such as uint16")
        return raw_span(path, np.dtype(dtype))
    if not path.stat().st_size:
        return raw_span(path, np.dtype("uint8"))
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole NumPy array: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise ValueError(f"{path} holds {array.dtype} {array.shape}; it must hold integers, in C order")
    return Span(path, array.dtype, array.offset, 0, array.size)


def split(spans: Sequence[Span], count: int) -> tuple[list[Span], list[Span]]:
    """Split the spans into the first `count` tokens and the rest."""
    before, after = [], []
    for span in spans:
        taken = min(count, span.length)
        before.append(replace(span, length=taken))
        after.append(replace(span, start=span.start + taken, length=span.length - taken))
        count -= taken
    return before, after


def fingerprint(spans: Sequence[Span]) -> str:
    """Hash the spans' content, and nothing of their names or times.

    A cache is known by its checksums. Token files are read whole if they have up to FINGERPRINTED tokens in all.
    Otherwise each gives its share of that many, from evenly spaced places that include its start and its end.
    """
    digest, total = hashlib.sha256(), sum(span.length for span in spans if not span.sums)
    for span in filter(lambda span: span.length, spans):
        digest.update(span.length.to_bytes(8, "little"))
        if span.sums:
            digest.update(span.sums.sums.tobytes())
            continue
        share = min(span.length, max(PER_FILE, FINGERPRINTED * span.length // total))
        places = min(share, max(2, -(-share // PER_PLACE)))
        width = -(-share // places)
        for place in range(places):
            start = (span.length - width) * place // max(1, places - 1)
            digest.update(span.read(start, width).astype("<u4").tobytes())
    return digest.hexdigest()[:32]


class Windows:
    """All runs of `width` tokens that lie within one span."""

    def __init__(self, spans: Sequence[Span], width: int, vocab_size: int):
        self.spans, self.width, self.vocab_size = spans, width, vocab_size
        self.tokens = sum(span.length for span in spans)
        self._firsts = np.cumsum([0, *(max(0, span.length - width + 1) for span in spans)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def choose(self, count: int, *key: int) -> np.ndarray:
        """Draw the indices of `count` random windows, which depend on `key` alone."""
        return np.random.default_rng(key).integers(len(self), size=count)

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Read the windows with these indices, as int64 [len(numbers), width]."""
        spans = np.searchsorted(self._firsts, numbers, "right") - 1
        places = zip(spans.tolist(), (numbers - self._firsts[spans]).tolist(), strict=True)
        return np.stack([self.spans[span].checked(start, self.width, self.vocab_size) for span, start in places])
