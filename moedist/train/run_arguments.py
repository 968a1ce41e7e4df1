"""What the commands that use a run's model share: their arguments for it, its tokenizer and its end tokens."""

import argparse
from pathlib import Path
from typing import Any

from moedist.train.data.tokenizers import BYTES as BYTE_TOKENIZER
from moedist.train.data.tokenizers import load_tokenizer
from moedist.train.loading import Saved
from moedist.train.settings import BYTES


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run's directory, for its newest checkpoint, or a checkpoint")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="by default a GPU if there is one")
    parser.add_argument("--base", help="where the base model of a model=hf run is now, if it has moved")
    parser.add_argument("--tokenizer", help=f"a name, a folder or '{BYTES}', in place of the run's")


def transformers_tokenizer(saved: Saved, given: str | None) -> Any:
    """Load the tokenizer that is given, or else the run's. None stands for bytes."""
    data = saved.settings.data_to_read
    if not given and not data.tokenizer and saved.progress.vocab_size != BYTE_TOKENIZER.size:
        raise ValueError(
            f"{saved.path} has a vocabulary of {saved.progress.vocab_size} and names no tokenizer; give the one that "
            f"made its tokens as --tokenizer, which may be '{BYTES}'"
        )
    if (name := given or data.tokenizer) in (None, BYTES):
        return None
    if (size := load_tokenizer(name).size) > saved.progress.vocab_size:
        raise ValueError(f"the tokenizer {name} has {size} tokens, and the run only {saved.progress.vocab_size}")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def document_end(tokenizer: Any) -> int | None:
    """The id that followed each document in training."""
    if tokenizer is None:
        return BYTE_TOKENIZER.end
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def align_special_tokens(model: Any, saved: Saved, tokenizer: Any) -> None:
    """Have a transformers model stop where its documents ended in training, and at its own end tokens.

    A model that was drawn for another tokenizer has none of its own, since its config's ids are another vocabulary's.
    """
    end, generation = document_end(tokenizer), model.module.generation_config
    if saved.settings.data.tokenizer and not model.settings.pretrained:
        ids = {name: getattr(tokenizer, name, None) for name in ("bos_token_id", "pad_token_id")}
        for config in (model.module.config.get_text_config(), generation):
            vars(config).update(ids, eos_token_id=end)
    own = generation.eos_token_id
    ends = own if isinstance(own, list) else [own] * (own is not None)
    if end is not None and end not in ends:
        generation.eos_token_id = [*ends, end]
