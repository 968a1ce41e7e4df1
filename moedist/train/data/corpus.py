"""`Corpus`: the training and validation tokens that the settings name, and their batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moedist.train.data.cache import tokenized
from moedist.train.data.sources import TOKEN_FORMATS, Sources, describe, format_of
from moedist.train.data.tokenizers import Tokenizer, load_tokenizer
from moedist.train.data.tokens import SAMPLE, Span, Windows, fingerprint, open_tokens, split
from moedist.train.ranks import Ranks
from moedist.train.settings import DataSettings, Settings


def _token_spans(files: Sequence[Path], settings: DataSettings, vocab_size: int) -> list[Span]:
    """Open and check the files if they are token files. For text, return no spans."""
    if not (ready := [path for path in files if format_of(path, settings) in TOKEN_FORMATS]):
        return []
    if len(ready) < len(files):
        text = next(path for path in files if path not in ready)
        raise ValueError(f"{ready[0]} is a token file and {text} is not; choose one kind, by a pattern such as *.npy")
    if settings.tokenizer is None and settings.vocab_size is None:
        raise ValueError(f"{ready[0]} is a token file; set data.vocab_size, or the data.tokenizer that made it")
    spans = [open_tokens(path, format_of(path, settings), settings.token_dtype) for path in ready]
    if not settings.skip_empty and (empty := [span.path for span in spans if not span.length]):
        raise ValueError(f"{empty[0]} is empty; leave it out, or set data.skip_empty=true")
    for span in spans:
        span.check_start(vocab_size)
    return spans


def _conflicts(settings: DataSettings, tokenizer: Tokenizer, spans: Sequence[Span]) -> Iterator[str]:
    """Yield each way in which the vocabulary contradicts the tokens, with advice after a semicolon."""
    key = "tokenizer" if settings.tokenizer else "vocab_size"
    named = f"data.{key}={getattr(settings, key)}"
    size = tokenizer.size if settings.tokenizer else settings.vocab_size or tokenizer.size
    texts, files = [span for span in spans if span.sums], [span for span in spans if not span.sums]
    if size < tokenizer.size and (largest := max((span.largest() for span in texts), default=0)) >= size:
        yield f"{named} cannot hold the text, which has the byte {largest}; leave it out"
    if not files:
        return
    if texts and not settings.tokenizer and (beyond := _first_beyond(files, tokenizer.size)):
        advice = "set the data.tokenizer that made the token files, or give one kind of file"
        yield f"{beyond}, and the text is read as bytes; {advice}"
    widest = max(files, key=lambda span: np.iinfo(span.dtype).max)
    if (ids := np.iinfo(widest.dtype).max + 1) < size:
        advice = "check data.token_dtype, or give the vocabulary that the file was made with"
        yield f"{widest.path} is read as {widest.dtype}, which has {ids:,} ids, and {named} has {size:,}; {advice}"


def _first_beyond(spans: Sequence[Span], size: int) -> str | None:
    """Name a file that starts with an id which a tokenizer of this size lacks."""
    starts = ((span.path, span.read(0, min(span.length, SAMPLE)).max()) for span in spans)
    return next((f"{path} holds the id {largest}" for path, largest in starts if largest >= size), None)


def _vocabulary_notes(
    settings: DataSettings, tokenizer: Tokenizer, spans: Sequence[Span], resumed: DataSettings | None
) -> Iterator[str]:
    """Refuse a vocabulary that contradicts the tokens, unless the resumed run had it already, and yield any doubts."""
    vocabulary = attrgetter("tokenizer", "vocab_size", "token_dtype")
    for conflict in _conflicts(settings, tokenizer, spans):
        if resumed is None or vocabulary(resumed) != vocabulary(settings):
            raise ValueError(conflict)
        yield f"going on as the run was saved, though {conflict.rpartition('; ')[0]}"
    if settings.tokenizer and settings.vocab_size and (beyond := _first_beyond(spans, tokenizer.size)):
        yield f"{beyond}, beyond the {tokenizer.size:,} of data.tokenizer={settings.tokenizer}; check that it made them"


@dataclass(frozen=True)
class Corpus:
    training: Windows
    validation: Windows
    sources: Sources
    notes: list[str]

    @classmethod
    def load(cls, settings: DataSettings, resumed: DataSettings | None = None) -> Self:
        """Open or tokenize the files. `resumed` are the settings of the checkpoint that the run resumes."""
        sources = Sources.find(settings)
        tokenizer = load_tokenizer(settings.tokenizer)
        size = settings.vocab_size or tokenizer.size
        if settings.tokenizer and size < tokenizer.size:
            raise ValueError(f"data.vocab_size={size} must be at least the tokenizer's {tokenizer.size}")
        parts = sources.parts
        ready = [_token_spans(files, reading, size) for files, reading in parts]  # their refusals need no tokenizing
        both = [each or [tokenized(*part, tokenizer)] for each, part in zip(ready, parts, strict=True)]
        spans = [span for each in both for span in each if span.length]
        notes = [*sources.notes(), *_vocabulary_notes(settings, tokenizer, spans, resumed)]
        if not sources.validation:
            count = math.floor(sum(span.length for span in both[0]) * (1 - settings.validation_fraction))
            both = list(split(both[0], count))
        training, validation = (Windows(each, settings.sequence_length + 1, size) for each in both)
        for name, windows in (("training", training), ("validation", validation)):
            if not len(windows):
                source = ", ".join(settings.validation_path or ()) * (windows is validation) or settings.source
                advice = "" if sources.validation else ", or change data.validation_fraction"
                raise ValueError(
                    f"the {name} part of {source} has {windows.tokens} tokens, and no sequence of {windows.width}; "
                    f"give more text, or lower data.sequence_length{advice}"
                )
        return cls(training, validation, sources, notes)

    @property
    def vocab_size(self) -> int:
        return self.training.vocab_size

    @property
    def description(self) -> str:
        """How the files were read: how many in which format and encoding, and by which tokenizer."""
        settings = self.sources.settings
        training, *validation = (describe(*part) for part in self.sources.parts)
        held_out = validation[0] if validation else f"the last {100 * settings.validation_fraction:g}%"
        tokens = settings.tokenizer or ("bytes" if self.training.spans[0].sums else "as stored")
        return f"read {training}; held out {held_out}; tokens: {tokens}, in a vocabulary of {self.vocab_size:,}"

    def fingerprint(self) -> str:
        """Hash the training and the validation tokens. This may read 2**26 tokens, so one rank should do it."""
        return fingerprint([*self.training.spans, *self.validation.spans])


def micro_batches(windows: Windows, settings: Settings, ranks: Ranks, *key: int) -> Sequence[Tensor]:
    """Return this rank's share of the batch `key`, as micro-batches [B, L + 1]. Any rank count gives the same batch."""
    numbers = np.split(windows.choose(settings.data.batch_size, *key), ranks.count)[ranks.rank]
    share = torch.from_numpy(ranks.each(lambda: windows.read(numbers)))
    return share.to(ranks.device, non_blocking=True).chunk(settings.accumulation_steps)
