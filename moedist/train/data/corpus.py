"""`Corpus`: the training and validation tokens that the settings name, and their batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moedist.train.data.cache import tokenized
from moedist.train.data.files import find_files, stdlib_files
from moedist.train.data.tokenizers import Tokenizer, load_tokenizer
from moedist.train.data.tokens import TOKEN_SUFFIXES, Span, Windows, open_tokens, split
from moedist.train.ranks import Ranks
from moedist.train.settings import DataSettings, Settings


def _spans(files: Sequence[Path], settings: DataSettings, tokenizer: Tokenizer) -> list[Span]:
    ready = [path for path in files if path.suffix.lower() in TOKEN_SUFFIXES]
    if not ready:
        return [tokenized(files, settings, tokenizer)]
    if len(ready) < len(files):
        text = next(path for path in files if path not in ready)
        raise ValueError(f"{ready[0]} is a token file and {text} is not; choose one kind, by a pattern such as *.npy")
    if settings.tokenizer is None and settings.vocab_size is None:
        raise ValueError(f"{ready[0]} is a token file; set data.vocab_size, or the data.tokenizer that made it")
    spans = [open_tokens(path, settings.token_dtype) for path in ready]
    if not settings.skip_empty and (empty := [span.path for span in spans if not span.length]):
        raise ValueError(f"{empty[0]} is empty; leave it out, or set data.skip_empty=true")
    for span in spans:
        span.check_start(settings.vocab_size or tokenizer.size)
    return spans


def _both(settings: DataSettings, tokenizer: Tokenizer) -> tuple[list[Span], list[Span]]:
    held_out = find_files("data.validation_path", settings.validation_path or [])
    given = _spans(held_out, settings, tokenizer) if held_out else None
    if settings.path is None:
        plain = replace(settings, skip_empty=True, encoding=None)
        training, validation = (_spans(files, plain, tokenizer) for files in stdlib_files())
        return training, given or validation
    excluded = {path.resolve() for path in held_out}
    if not (files := [path for path in find_files("data.path", settings.path) if path.resolve() not in excluded]):
        raise ValueError("data.validation_path holds all files of data.path, and leaves none to train on")
    spans = _spans(files, settings, tokenizer)
    if given:
        return spans, given
    return split(spans, math.floor(sum(span.length for span in spans) * (1 - settings.validation_fraction)))


@dataclass(frozen=True)
class Corpus:
    training: Windows
    validation: Windows

    @classmethod
    def load(cls, settings: DataSettings) -> Self:
        tokenizer = load_tokenizer(settings.tokenizer)
        size = settings.vocab_size or tokenizer.size
        if settings.tokenizer and size < tokenizer.size:
            raise ValueError(f"data.vocab_size={size} must be at least the tokenizer's {tokenizer.size}")
        corpus = cls(*(Windows(spans, settings.sequence_length + 1, size) for spans in _both(settings, tokenizer)))
        for name, windows in vars(corpus).items():
            if not len(windows):
                raise ValueError(
                    f"the {name} part of {settings.source} has {windows.tokens} tokens, "
                    f"and no sequence of {windows.width}; give more text, lower data.sequence_length, "
                    "or change data.validation_fraction"
                )
        return corpus

    @property
    def vocab_size(self) -> int:
        return self.training.vocab_size


def micro_batches(windows: Windows, settings: Settings, ranks: Ranks, *key: int) -> Sequence[Tensor]:
    """Return this rank's share of the batch `key`, as micro-batches [B, L + 1]. Any rank count gives the same batch."""
    numbers = np.split(windows.choose(settings.data.batch_size, *key), ranks.count)[ranks.rank]
    share = torch.from_numpy(ranks.each(lambda: windows.read(numbers)))
    return share.to(ranks.device, non_blocking=True).chunk(settings.accumulation_steps)
