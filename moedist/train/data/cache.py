"""Text files as one token file, made once for all ranks and all later runs."""

import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from moedist.runtime.disk import cache_folder, drafting
from moedist.train.data.blocks import BlockSums
from moedist.train.data.text import PIECE, documents
from moedist.train.data.tokenizers import Tokenizer
from moedist.train.data.tokens import Span, raw_span
from moedist.train.settings import DataSettings

VERSION = 2  # part of the cache key; raise it when text is tokenized or stored differently
TEXTS_AT_ONCE = 32


def _texts(path: Path, settings: DataSettings) -> Iterator[tuple[str, bool]]:
    """Yield runs of whole lines, of about PIECE characters, each with whether it ends a document."""
    found = False
    for document in documents(path, settings):
        lines: list[str] = []
        size = 0
        for line in document:
            if size >= PIECE:
                yield "".join(lines), False
                lines, size = [], 0
            lines.append(line)
            size += len(line)
        if lines:
            found = True
            yield "".join(lines), True
    if not found and not settings.skip_empty:
        raise ValueError(f"{path}, line 1: the file is empty or blank; leave it out, or set data.skip_empty=true")


def _tokens(files: Sequence[Path], settings: DataSettings, tokenizer: Tokenizer) -> Iterator[Sequence[int]]:
    texts = (text for path in files for text in _texts(path, settings))
    while batch := list(itertools.islice(texts, TEXTS_AT_ONCE)):
        for ids, (_, last) in zip(tokenizer.encode([text for text, _ in batch]), batch, strict=True):
            yield ids
            if last and tokenizer.end is not None:
                yield [tokenizer.end]


def _name(files: Sequence[Path], settings: DataSettings, tokenizer: Tokenizer) -> str:
    reading = [VERSION, tokenizer.identity, settings.format, settings.text_key, settings.encoding, settings.skip_empty]
    digest = hashlib.sha256(json.dumps(reading).encode())
    for path in files:
        try:
            status = path.stat()
        except OSError as error:
            raise ValueError(f"{path}, line 1: cannot be read: {error.strerror}") from None
        # `cp -p`, rsync and tar can put other data under an old modification time, but not under an old ctime.
        digest.update(json.dumps([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]).encode())
    return digest.hexdigest()[:32]


def tokenized(files: Sequence[Path], settings: DataSettings, tokenizer: Tokenizer) -> Span:
    """Return the files' tokens from the cache. The first process to come writes them, and the others wait for it."""
    folder = Path(settings.cache) if settings.cache else cache_folder() / "tokens"
    dtype = np.min_scalar_type(tokenizer.size - 1)
    path = folder / f"{_name(files, settings, tokenizer)}.{dtype}.bin"
    try:
        if not (sums := BlockSums.open(path)):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                sums = BlockSums.open(path) or _write(path, _tokens(files, settings, tokenizer), dtype)
    except OSError as error:
        problem = f"{path} is unreadable or damaged, and cannot be made anew"
        problem = problem if os.path.exists(path) else f"cannot keep tokens in {folder}"
        raise ValueError(f"{problem} ({error.strerror}); set data.cache to a writable folder with room") from None
    return replace(raw_span(path, dtype), sums=sums)


def _write(path: Path, runs: Iterator[Sequence[int]], dtype: np.dtype) -> BlockSums:
    if path.exists():  # only the process that holds the lock knows, and it may be any rank
        print(f"the token cache {path} is damaged, so it is being made anew", file=sys.stderr, flush=True)
    with drafting(path) as draft:
        with draft.open("wb") as file:
            for ids in runs:
                file.write(ids if isinstance(ids, bytes) else np.asarray(ids, dtype).tobytes())
        return BlockSums.write(path, draft)
