"""Starting the trainer as a user does, and reading what it leaves."""

import re

from hydra import compose, initialize_config_dir

from moedist.train.command_line import for_hydra
from moedist.train.settings.auto import Chooser
from moedist.train.settings.presets import CONFIGS
from moedist.train.watching.metrics import read_records
from tests.processes import start, torchrun
from tests.ranks import run_program
from tests.sides import GPU

TRAINER = "-m", "moedist.train"
QUICK = ["steps=40", "data.batch_size=8", "data.sequence_length=64", "data.validation_batches=8"]
BRIEF = ["data.batch_size=12", "data.sequence_length=32", "data.validation_batches=1", "model.num_experts=12"]
BRIEF += ["log_every=2", "optimizer.warmup_steps=2", "quantization_error_every=off"]
BRIEF += [] if GPU else ["model.hidden_size=64", "model.intermediate_size=32"]


def settings(*overrides, run=CONFIGS):
    """The settings of a command whose directory is `run`, which by default holds no run."""
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return Chooser().settings(compose("train", for_hydra(overrides)), run)


def _arguments(folder, overrides, main=TRAINER):
    where = [f"hydra.{'sweep' if '--multirun' in overrides else 'run'}.dir={folder}"] if folder else []
    return *main, *where, *overrides


def launch(ranks, folder, *overrides):
    """The process of torchrun itself, still running."""
    return start(*torchrun(ranks), *_arguments(folder, overrides), OMP_NUM_THREADS="1")


def run(ranks, folder, *overrides, main=TRAINER, **options):
    """As `run_program` does it, so without torchrun if `ranks` is 0."""
    return run_program(ranks, *_arguments(folder, overrides, main), OMP_NUM_THREADS="1", **options)


def figures(done, label):
    assert done.returncode == 0, done.stderr
    return [float(value.replace(",", "")) for value in re.findall(rf"{label} +([\d.,]*\d)", done.stdout)]


def results(folder):
    """A run's records, without what depends on the machine's state."""
    varying = "tokens_per_second", "peak_memory_bytes"
    return [{key: value for key, value in each.items() if key not in varying} for each in read_records(folder)]
