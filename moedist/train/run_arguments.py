"""What the commands that use a run's model share: their arguments for it, and its tokenizer."""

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
