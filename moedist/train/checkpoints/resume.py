"""Whether a run begins anew or from a checkpoint, and which changes of its settings that allows."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moedist.train.checkpoints.checkpoint import (
    ALONE,
    Progress,
    checkpoints_of,
    find_damage,
    is_checkpoint,
    last_whole,
    read_progress,
    siblings,
)
from moedist.train.ranks import Ranks
from moedist.train.settings import BOOKKEEPING, Settings, settings_file
from moedist.train.settings.schema import values_of
from moedist.train.stops import Stop

# These change how a step is computed, and its result only by rounding.
PLACEMENT = "parallel.", "accumulation_steps", "deterministic", "compile", "activation_checkpointing"
# A command that differs only in these keys continues the run in its directory. Any other change needs `resume`.
OPERATIONAL = (*BOOKKEEPING, *PLACEMENT, "steps", "data.validation_batches")
# The keys of the model that its state does not depend on. A base model may move, since it has a fingerprint.
STATELESS = ("model.exchange.", "model.bf16_layers", "model.name", "model.own_aux_loss")


@dataclass(frozen=True)
class Start:
    """A checkpoint to resume. `damaged` are the run's later ones, which it must set aside before it writes."""

    checkpoint: Path
    progress: Progress
    saved: Settings
    changes: list[str]
    damaged: list[Path]

    def on_data(self, fresh: Progress) -> tuple[Progress, list[str]]:
        """Return the progress to go on from with the data that `fresh` describes, and the lines that say so."""
        old, tokens = self.progress, fresh.corpus_tokens
        if old.vocab_size != fresh.vocab_size:
            raise ValueError(f"{self.checkpoint} has a vocabulary of {old.vocab_size}, and the data {fresh.vocab_size}")
        notes = [f"resuming {self.checkpoint}", *(f"changed {change}" for change in self.changes)]
        if old.corpus_tokens != tokens:
            notes.append(f"the training data has changed from {old.corpus_tokens:,} to {tokens:,} tokens")
        elif old.corpus_fingerprint not in (None, fresh.corpus_fingerprint):
            notes.append(f"the data has changed in content, though it still has {tokens:,} tokens to train on")
        return replace(old, corpus_tokens=tokens, corpus_fingerprint=fresh.corpus_fingerprint), notes


def _changes(old: Settings, new: Settings) -> dict[str, str]:
    before, after = values_of(old), values_of(new)
    changed = [key for key in before | after if before.get(key) != after.get(key) and key != "resume"]
    return {key: f"{key} from {before.get(key)!r} to {after.get(key)!r}" for key in changed}


def _listed(changes: dict[str, str], keys: Iterable[str]) -> str:
    return ", ".join(changes[key] for key in keys)


def _groups(path: Path) -> set[str]:
    return {key.partition(".")[0] for key in settings_file.read_values(path)}


def _damage_to_run_settings(run: Path) -> str | None:
    """Say why a run's own settings cannot be used. They have no checksum, but have all its checkpoints' groups."""
    path = run / settings_file.NAME
    try:
        groups = _groups(path)
    except ValueError as error:
        return f"{path} is damaged ({error})" if path.exists() else f"{path} is missing"
    for last in checkpoints_of(run)[-1:]:
        if not find_damage(last, shards=False) and (lost := _groups(last / settings_file.NAME) - groups):
            return f"{path} is damaged (it has lost {', '.join(sorted(lost))})"
    return None


def _offer(whole: Path | None, in_place: bool) -> str:
    """Spell the overrides that go on from `whole`, with any settings that its run was given since."""
    if whole is None:
        return "there is no whole checkpoint to go back to, so restore a copy, or start anew in another directory"
    run, name = whole.parent.parent, settings_file.NAME
    overrides = [f"resume={whole}"]
    if not _damage_to_run_settings(run) and (run / name).read_bytes() != (whole / name).read_bytes():
        overrides.append(f"config={run / name}")
    if in_place:
        overrides.append(f"hydra.run.dir={run}")
    return f"to go on from the last whole checkpoint, give {shlex.join(overrides)}"


def check_resumable(folder: Path) -> None:
    """Refuse a `resume=` whose settings are damaged. This is for the command line, which needs them before all else."""
    folder = folder.absolute()
    if is_checkpoint(folder):
        problem, others = find_damage(folder, shards=False), siblings(folder)
    else:
        others = checkpoints_of(folder)
        problem = _damage_to_run_settings(folder) if others else None
    if problem:
        raise ValueError(f"{problem}; {_offer(last_whole(others), in_place=not is_checkpoint(folder))}")


def _wanted(settings: Settings, run: Path) -> tuple[Path | None, list[Path]]:
    """Return the checkpoint to resume, and the run's later ones.

    The run's own beats another's that `resume=` names, so that a repeated command continues its run.
    """
    own = checkpoints_of(run)
    if settings.resume is None:
        return own[-1] if own else None, []
    named = Path(settings.resume)
    if not (found := [named] if is_checkpoint(named) else checkpoints_of(named)):
        raise ValueError(f"resume={named} holds no checkpoint; leave it out to start anew")
    for number, path in enumerate(own):
        if path.resolve() == found[-1].resolve():
            return path, own[number + 1 :]
    return (own or found)[-1], []


def _check_directory(settings: Settings, run: Path, later: Sequence[Path]) -> None:
    """Refuse to write into another run. `later` are its damaged checkpoints that `resume=` goes back behind."""
    named, own = Path(settings.resume).resolve() if settings.resume else None, checkpoints_of(run)
    if not (run / settings_file.NAME).exists() or named == run.resolve() or later:
        return
    if own and (problem := _damage_to_run_settings(run)):
        if named != own[-1].resolve():
            raise ValueError(f"{problem}; {_offer(last_whole(own), in_place=True)}")
        return
    changes = _changes(settings_file.read_settings(run), settings)
    if listed := _listed(changes, (key for key in changes if not key.startswith(OPERATIONAL))):
        advice = f"continue that run with resume={run}" if own else "delete that one, which has no checkpoint"
        raise ValueError(f"{run} holds another run: this one changes {listed}; use another directory, or {advice}")


def find_start(settings: Settings, run: Path, ranks: Ranks = ALONE) -> Start | None:
    """Find and verify the checkpoint to resume, or return None for a new run. All ranks must call it. It only reads."""
    wanted, later = ranks.first(lambda: _wanted(settings, run))
    if last_whole(later, ranks):
        raise Stop(f"{run} has checkpoints after resume={settings.resume}; go on from it in another hydra.run.dir")
    ranks.first(lambda: _check_directory(settings, run, later))
    if wanted is None:
        return None
    if problem := find_damage(wanted, ranks):
        whole = last_whole(ranks.first(lambda: siblings(wanted)), ranks)
        raise Stop(f"{problem}; {ranks.first(lambda: _offer(whole, in_place=wanted.parent.parent == run))}")
    return ranks.first(lambda: _start(settings, wanted, later))


def _start(settings: Settings, checkpoint: Path, damaged: list[Path]) -> Start:
    """Check the settings against those of a whole checkpoint."""
    progress, saved = read_progress(checkpoint), settings_file.read_settings(checkpoint)
    changes = _changes(saved, settings)
    fixed = [key for key in changes if key.startswith("model.") and not key.startswith(STATELESS)]
    if saved.model.balance.losses != settings.model.balance.losses:  # each has a running sum
        fixed += [key for key in changes if key.endswith("_loss")]
    fixed += [key for key in changes if key.startswith(("optimizer._target_", "optimizer.args"))]  # kept in its state
    if "optimizer.name" in changes:  # each has a state of its own kind
        raise ValueError(
            f"{checkpoint} holds the state of optimizer={saved.optimizer.name}, and cannot be resumed with "
            f"optimizer={settings.optimizer.name}; keep that optimizer, or start a new run"
        )
    if fixed:
        raise ValueError(f"{checkpoint} cannot be resumed with a change of {_listed(changes, fixed)}")
    if progress.step > settings.steps:
        raise ValueError(f"steps={settings.steps} must be at least the {progress.step} that {checkpoint} has done")
    placed = [key for key in changes if key.startswith(PLACEMENT) and key not in BOOKKEEPING]
    if placed and progress.step == settings.steps:
        advice = "use another directory, or more steps"
        raise ValueError(f"{checkpoint} ends its run, so nothing would change {_listed(changes, placed)}; {advice}")
    if settings.switch.step and settings.switch.step <= progress.step + 1:
        values = values_of(settings)
        for key, override in (("recipe.name", "switch.recipe"), ("recipe.four_over_six", "switch.four_over_six")):
            if key in changes and values[override] is not None:
                raise ValueError(
                    f"{checkpoint} is past switch.step={settings.switch.step}, so a new {key} would not be used; "
                    f"set {override}={values[key]} instead"
                )
    return Start(checkpoint, progress, saved, list(changes.values()), damaged)
