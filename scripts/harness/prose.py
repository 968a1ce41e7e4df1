"""Text for the scripts that run pretrained models."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor


def prose(model: str, file: Path | None, length: int, fewest: int) -> Tensor:
    """Rows of `length` tokens, from a file or from the language reference that comes with Python."""
    text = "\n".join(topics.values()) if file is None else file.read_text(encoding="utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    if len(ids) < fewest * length:
        sys.exit(f"the text has {len(ids)} tokens; {fewest} sequences of {length} need {fewest * length}")
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
