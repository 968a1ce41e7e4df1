"""`Corpus`: the training and validation tokens that the settings name, and their batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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


def _vocabulary_conflicts(
    settings: DataSettings, tokenizer: Tokenizer, spans: Sequence[Span], has_text: bool
) -> Iterator[tuple[str, str]]:
    """Yield each key that contradicts the others or the token files `spans`, with the reason."""
    key = "tokenizer" if settings.tokenizer else "vocab_size"
    named, size = f"data.{key}={getattr(settings, key)}", tokenizer.size
    if not settings.tokenizer and (size := settings.vocab_size or size) < tokenizer.size and has_text:
        yield key, f"{named} cannot hold text, whose bytes are {tokenizer.size} tokens; leave it out"
    if not (spans := [span for span in spans if span.length]):
        return
    if has_text and not settings.tokenizer and size > tokenizer.size:
        advice = "set the data.tokenizer that made the token files, or give one kind of file"
        yield key, f"{spans[0].path} has ids of {named}, and the text would be read as bytes; {advice}"
    widest = max(spans, key=lambda span: np.iinfo(span.dtype).max)
    if (ids := np.iinfo(widest.dtype).max + 1) < size:
        advice = "check data.token_dtype, or give the vocabulary that the file was made with"
        yield key, f"{widest.path} is read as {widest.dtype}, which has {ids:,} ids, and {named} has {size:,}; {advice}"
    if settings.token_dtype and all(span.header for span in spans):  # so all are .npy files
        for span in [span for span in spans if span.dtype.name != settings.token_dtype][:1]:
            problem = f"data.token_dtype={settings.token_dtype}, but {span.path} says that it holds {span.dtype}"
            yield "token_dtype", f"{problem}; leave it out"
    for span in spans if settings.tokenizer and settings.vocab_size else ():  # the padding hides these from check_start
        if (largest := span.read(0, min(span.length, SAMPLE)).max()) >= size:
            yield key, f"{span.path} holds the id {largest}, and {named} has {size:,}; name the tokenizer that made it"
            break


def _settle(conflicts: Iterable[tuple[str, str]], settings: DataSettings, resumed: DataSettings | None) -> list[str]:
    """Refuse a contradiction, unless the run that is being resumed had that value already. Return notes on those."""
    notes = []
    for key, problem in conflicts:
        if resumed is None or getattr(resumed, key) != getattr(settings, key):
            raise ValueError(problem)
        notes.append(f"going on as the run was saved, though {problem.rpartition('; ')[0]}")
    return notes


@dataclass(frozen=True)
class Corpus:
    training: Windows
    validation: Windows
    sources: Sources
    notes: list[str]

    @classmethod
    def load(cls, settings: DataSettings, resumed: DataSettings | None = None) -> Self:
        """Check the settings, and then tokenize. `resumed` are the settings of the checkpoint that the run resumes."""
        sources = Sources.find(settings)
        notes = _settle((*sources.unread_settings(), *sources.stray_metadata()), settings, resumed)
        tokenizer = load_tokenizer(settings.tokenizer)
        size = settings.vocab_size or tokenizer.size
        if settings.tokenizer and size < tokenizer.size:
            raise ValueError(f"data.vocab_size={size} must be at least the tokenizer's {tokenizer.size}")
        parts = sources.parts
        ready = [_token_spans(files, reading, size) for files, reading in parts]
        spans = [span for each in ready for span in each]
        notes += _settle(_vocabulary_conflicts(settings, tokenizer, spans, not all(ready)), settings, resumed)
        both = [each or [tokenized(*part, tokenizer)] for each, part in zip(ready, parts, strict=True)]
        if not sources.validation:
            count = math.floor(sum(span.length for span in both[0]) * (1 - settings.validation_fraction))
            both = list(split(both[0], count))
        training, validation = (Windows(each, settings.sequence_length + 1, size) for each in both)
        for name, windows in (("training", training), ("validation", validation)):
            if not len(windows):
                source = ", ".join(settings.validation_path or ()) * (windows is validation) or settings.source
                raise ValueError(
                    f"the {name} part of {source} has {windows.tokens} tokens, and no sequence of {windows.width}; "
                    "give more text, or lower data.sequence_length"
                    + ", or change data.validation_fraction"
                    * (not sources.validation)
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
