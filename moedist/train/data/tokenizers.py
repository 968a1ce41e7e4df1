"""From text to token ids: as bytes, or by a tokenizer of transformers."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer. `end` is the id that follows each document, if any; `identity` changes whenever the ids may."""

    encode: Callable[[list[str]], Sequence[Sequence[int]]]
    size: int
    end: int | None
    identity: str


BYTES = Tokenizer(lambda texts: [text.encode() for text in texts], 256, 0, "bytes")


def load_tokenizer(name: str | None) -> Tokenizer:
    """Load a tokenizer by its name on the Hugging Face Hub, or from a folder. None gives one token per byte."""
    if name is None:
        return BYTES
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError(f"data.tokenizer={name} needs transformers; install moedist with the extra 'hf'") from None
    advice = "give a model's name on the Hugging Face Hub or a tokenizer's folder, or bytes"
    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client and the parsers have no common error class
        raise ValueError(f"data.tokenizer={name} cannot be loaded; {advice}. transformers said: {error}") from None
    vocabulary = loaded.get_vocab()
    if not vocabulary.keys() - set(loaded.all_special_tokens):  # what transformers makes of a config.json alone
        raise ValueError(f"data.tokenizer={name} has no vocabulary; {advice}")
    backend = getattr(loaded, "backend_tokenizer", None)
    rules = backend.to_str() if backend else json.dumps([type(loaded).__name__, sorted(vocabulary.items())])
    end = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id

    def encode(texts: list[str]) -> Sequence[Sequence[int]]:
        return loaded(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    return Tokenizer(encode, max(vocabulary.values()) + 1, end, f"{hashlib.sha256(rules.encode()).hexdigest()} {end}")
