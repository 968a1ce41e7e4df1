"""A run from its start to its end: steps, records, checkpoints and signals."""

import contextlib
import gc
import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from moedist.runtime.disk import write_whole
from moedist.train.checkpoints import checkpoint
from moedist.train.checkpoints.checkpoint import Progress
from moedist.train.checkpoints.resume import find_start
from moedist.train.data.corpus import Corpus
from moedist.train.optimizers import check_available
from moedist.train.placement import check_model
from moedist.train.ranks import Ranks
from moedist.train.settings import Settings, settings_file
from moedist.train.stops import Interrupted, Stop, deferred_signals
from moedist.train.trainer import Trainer
from moedist.train.watching.dashboards import Writer, check_dashboards
from moedist.train.watching.metrics import Record, record_writer
from moedist.train.watching.report import describe_end, describe_layers, describe_step
from moedist.train.watching.terminal import with_progress_bar


def _set_up_torch(settings: Settings, ranks: Ranks) -> None:
    gc.collect()  # frees the model of a sweep's previous run
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which torch asks for with deterministic algorithms
    torch.use_deterministic_algorithms(settings.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if ranks.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@contextlib.contextmanager
def _locked(run: Path) -> Iterator[None]:
    try:
        lock = FileLock(run / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is writing to {run}; wait for it, or choose another hydra.run.dir") from None
    with lock:
        yield


def _begin(settings: Settings, run: Path, ranks: Ranks) -> tuple[Trainer, list[Path]]:
    """Build the trainer and load any checkpoint. All that can refuse a run is here, and none of it writes to `run`."""
    ranks.each(lambda: check_available(settings.optimizer, ranks.device))
    ranks.each(lambda: check_model(settings, ranks))
    ranks.first(lambda: check_dashboards(settings))
    start = find_start(settings, run, ranks)
    corpus = ranks.each(lambda: Corpus.load(settings.data_to_read, start.saved.data_to_read if start else None))
    fresh = Progress(corpus.vocab_size, corpus.training.tokens, corpus_fingerprint=ranks.first(corpus.fingerprint))
    if len(sizes := set(ranks.gather((fresh.corpus_tokens, corpus.validation.tokens, fresh.vocab_size)))) > 1:
        found = " and ".join(map(str, sorted(sizes)))
        raise Stop(f"the ranks' data has the (training, validation, vocabulary) sizes {found}; give all the same")
    progress, resuming = ranks.each(lambda: start.on_data(fresh)) if start else (fresh, [])
    trainer = ranks.each(lambda: Trainer(settings, corpus, progress, ranks))
    reading = "\n".join([corpus.description, *corpus.notes])
    ranks.say(
        f"{trainer.model.describe()}\n"
        f"{describe_layers(settings.model, settings.recipe_at(trainer.progress.step))}\n"
        f"{ranks.count} × {ranks.device.type} over {dist.get_backend()}\n"
        f"{fresh.corpus_tokens:,} tokens to train on, from {settings.data.source}\n"
        f"{reading}\n"
        f"writing to {run}{'' if settings.checkpoint.enabled else ', without checkpoints'}"
    )
    if start:
        checkpoint.load(start.checkpoint, trainer.state, ranks)
        ranks.say("\n".join(resuming))
    return trainer, start.damaged if start else []


def _save(trainer: Trainer, run: Path) -> str:
    settings = trainer.settings
    if not settings.checkpoint.enabled:
        return "nothing, since checkpoints are off"
    trainer.validate(1)  # raises if the last update ruined the weights
    return str(checkpoint.save(run, trainer.state, trainer.progress, settings, trainer.ranks))


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _speed(settings: Settings, seconds: list[float], since: int) -> float:
    """Return the tokens per second from step `since` on. The first step compiles, and counts only if it is alone."""
    timed = seconds[max(since, 1) :] or seconds
    return settings.data.batch_size * settings.data.sequence_length * len(timed) / sum(timed)


def _run_steps(
    trainer: Trainer, run: Path, steps: Iterable[int], write: Writer | None, signals: list[int]
) -> tuple[Record, float]:
    """Run the steps left, and return the last record and the tokens per second, not timing validation or saving."""
    settings, ranks, first = trainer.settings, trainer.ranks, trainer.progress.step + 1
    seconds: list[float] = []
    record, recorded = {}, 0
    prune, unpruned = partial(checkpoint.prune, run, settings.checkpoint, ranks), True
    for step in steps:
        last, start = step == settings.steps, time.perf_counter()
        validates, saves = last or _due(step, settings.validate_every), last or _due(step, settings.checkpoint.every)
        measures = settings.quantization_error_every and (last or _due(step, settings.quantization_error_every))
        logs = validates or measures or step == 1 or _due(step, settings.log_every)
        signalled = trainer.step(signals)
        if (logs or saves or step == first) and ranks.device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if unpruned:  # only now has the newest checkpoint shown that training can go on from it
            prune()
        unpruned = saves
        if logs:
            record = trainer.take_record() | {"tokens_per_second": _speed(settings, seconds, recorded)}
            recorded = len(seconds)
            if validates:
                record |= trainer.validate(settings.data.validation_batches)
            if measures:
                record |= trainer.quantization_error()
            if write:
                write(record)
            ranks.say(describe_step(record, settings.steps))
        if saves or signalled:
            saved = _save(trainer, run)
            if signalled and not last:
                raise _interrupted(f"at step {step} by a signal, and saved {saved}", signals, ranks)
    prune()
    return record, _speed(settings, seconds, 0)


def _interrupted(what: str, signals: list[int], ranks: Ranks) -> Interrupted:
    return Interrupted(f"stopped {what}", max(ranks.gather(max(signals, default=0))))


def train(settings: Settings, run: Path, ranks: Ranks) -> float:
    """Train one run to its end, and return the validation loss. All ranks must call it."""
    _set_up_torch(settings, ranks)
    with contextlib.ExitStack() as scope:
        ranks.first(lambda: scope.enter_context(_locked(run)))
        trainer, damaged = _begin(settings, run, ranks)
        if trainer.progress.step == settings.steps:
            loss = trainer.validate(settings.data.validation_batches)["validation_loss"]
            ranks.say(f"all {settings.steps} steps were done already; validation loss {loss:.4f}")
            return loss
        signals = scope.enter_context(deferred_signals())
        checkpoint.set_aside(damaged, ranks)
        ranks.first(lambda: write_whole(run / settings_file.NAME, settings_file.as_yaml(settings)))
        done = trainer.progress.step
        write = ranks.each(lambda: None if ranks.rank else scope.enter_context(record_writer(run, done, settings)))
        steps = with_progress_bar(range(done + 1, settings.steps + 1), shown=ranks.rank == 0)
        scope.callback(steps.close)
        record, rate = _run_steps(trainer, run, steps, write, signals)
        ranks.say(describe_end(record, rate, "byte" if trainer.corpus.vocab_size == 256 else "token"))
        if any(ranks.gather(bool(signals))):  # a sweep must not go on
            raise _interrupted("by a signal, after the last step", signals, ranks)
    return record["validation_loss"]
