"""The corpus, as bytes, and the batches that are cut from it."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from moedist.train.ranks import Ranks
from moedist.train.settings import DataSettings

VOCABULARY = 256
HELD_OUT_EVERY = 20
# Installed packages are not the standard library, and many distributions leave out its tests.
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def stdlib_files() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - SKIPPED_FOLDERS
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(files)


def load_corpus(settings: DataSettings) -> tuple[Tensor, Tensor]:
    """Training and validation bytes. Whole files are held out, so no validation text has been trained on."""
    training, validation = bytearray(), bytearray()
    for number, path in enumerate(stdlib_files()):
        (training if number % HELD_OUT_EVERY else validation).extend(path.read_bytes())
    if (shortest := min(len(training), len(validation))) <= settings.sequence_length:
        raise ValueError(f"data.sequence_length={settings.sequence_length} must be under the corpus's {shortest} bytes")
    return torch.frombuffer(training, dtype=torch.uint8), torch.frombuffer(validation, dtype=torch.uint8)


def batches(text: Tensor, settings: DataSettings, ranks: Ranks, seed: int) -> Iterator[Tensor]:
    """This rank's share [B, L + 1] of random windows, without end. Any rank count gives the same batch."""
    generator = torch.Generator().manual_seed(seed)
    windows = text.unfold(0, settings.sequence_length + 1, 1)
    while True:
        starts = torch.randint(len(windows), (ranks.count, settings.batch_size // ranks.count), generator=generator)
        yield windows[starts[ranks.rank]].to(ranks.device, torch.long, non_blocking=True)
