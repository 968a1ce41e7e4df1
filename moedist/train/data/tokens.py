"""Token files, which are memory-mapped, and the windows that are cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

TOKEN_SUFFIXES = (".npy", ".bin")


@dataclass(frozen=True)
class Span:
    """`length` tokens of a file, from its token `start`. `header` is the bytes before its first."""

    path: Path
    dtype: np.dtype
    header: int
    start: int
    length: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Each read has a map of its own, so that the process keeps no page of the file, and no descriptor."""
        offset = self.header + (self.start + start) * self.dtype.itemsize
        return np.array(np.memmap(self.path, self.dtype, "r", offset, (count,)), np.int64)


def raw_span(path: Path, dtype: np.dtype) -> Span:
    count, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise ValueError(f"{path} is no whole number of {dtype} tokens; check data.token_dtype")
    return Span(path, dtype, 0, 0, count)


def open_tokens(path: Path, dtype: str | None) -> Span:
    """A .npy file has a dtype of its own."""
    if path.suffix.lower() == ".bin":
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
    """The first `count` tokens, and the rest."""
    before, after = [], []
    for span in spans:
        taken = min(count, span.length)
        before.append(replace(span, length=taken))
        after.append(replace(span, start=span.start + taken, length=span.length - taken))
        count -= taken
    return before, after


class Windows:
    """All runs of `width` tokens that lie within one span."""

    def __init__(self, spans: Sequence[Span], width: int, vocab_size: int):
        self.spans, self.width, self.vocab_size = spans, width, vocab_size
        self.tokens = sum(span.length for span in spans)
        self._firsts = np.cumsum([0, *(max(0, span.length - width + 1) for span in spans)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def draw(self, count: int, *key: int) -> np.ndarray:
        """Random windows [count, width], which depend on `key` alone."""
        return np.stack([self._window(int(n)) for n in np.random.default_rng(key).integers(len(self), size=count)])

    def _window(self, number: int) -> np.ndarray:
        index = int(np.searchsorted(self._firsts, number, "right")) - 1
        span, start = self.spans[index], number - int(self._firsts[index])
        window = span.read(start, self.width)
        if len(wrong := np.flatnonzero((window < 0) | (window >= self.vocab_size))):
            raise ValueError(
                f"{span.path}, token {span.start + start + wrong[0]}: {window[wrong[0]]} is outside the vocabulary of "
                f"{self.vocab_size}; check data.vocab_size, data.tokenizer and data.token_dtype"
            )
        return window
