"""Whether a run begins anew or from a checkpoint, and which changes of its settings that allows."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from moedist.train import settings_file
from moedist.train.checkpoint import PROGRESS, Progress, checkpoints_of, read_progress
from moedist.train.schema import values_of
from moedist.train.settings import BOOKKEEPING, Settings

# These change how a step is computed, and its result only by rounding.
PLACEMENT = "parallel.", "accumulation_steps", "deterministic", "compile", "activation_checkpointing"
# A command that differs only in these keys continues the run in its directory. Any other change needs `resume`.
OPERATIONAL = (*BOOKKEEPING, *PLACEMENT, "steps", "data.validation_batches")
# The keys of the model that its state does not depend on.
STATELESS = ("model.exchange.", "model.bf16_layers")


@dataclass(frozen=True)
class Start:
    checkpoint: Path
    progress: Progress
    notes: list[str]


def _changes(old: Settings, new: Settings) -> dict[str, str]:
    before, after = values_of(old), values_of(new)
    changed = [key for key in before | after if before.get(key) != after.get(key) and key != "resume"]
    return {key: f"{key} from {before.get(key)!r} to {after.get(key)!r}" for key in changed}


def _listed(changes: dict[str, str], keys: Iterable[str]) -> str:
    return ", ".join(changes[key] for key in keys)


def _checkpoint(settings: Settings, run: Path) -> Path | None:
    """Pick the checkpoint to resume, if any. The run's own beats `resume=`, so a repeated command continues its run."""
    named, own = Path(settings.resume) if settings.resume else None, checkpoints_of(run)
    if (run / settings_file.NAME).exists() and not (named and named.resolve() == run.resolve()):
        changes = _changes(settings_file.read_settings(run), settings)
        if listed := _listed(changes, (key for key in changes if not key.startswith(OPERATIONAL))):
            advice = f"continue that run with resume={run}" if own else "delete that one, which has no checkpoint"
            raise ValueError(f"{run} holds another run: this one changes {listed}; use another directory, or {advice}")
    if named is None:
        return own[-1] if own else None
    if not (found := [named] if (named / PROGRESS).exists() else checkpoints_of(named)):
        raise ValueError(f"resume={named} holds no checkpoint; leave it out to start anew")
    if own and found[-1].resolve() in [path.resolve() for path in own[:-1]]:
        raise ValueError(f"{run} has checkpoints after resume={named}; go on from it in another hydra.run.dir")
    return own[-1] if own else found[-1]


def find_start(settings: Settings, run: Path, fresh: Progress) -> Start | None:
    """Find the checkpoint to resume and check the settings against it, or return None for a new run. It only reads."""
    if (checkpoint := _checkpoint(settings, run)) is None:
        return None
    progress, saved = read_progress(checkpoint), settings_file.read_settings(checkpoint)
    changes = _changes(saved, settings)
    fixed = [key for key in changes if key.startswith("model.") and not key.startswith(STATELESS)]
    if saved.model.balance.losses != settings.model.balance.losses:  # each has a running sum
        fixed += [key for key in changes if key.endswith("_loss")]
    if "optimizer.name" in changes:  # each has a state of its own kind
        raise ValueError(
            f"{checkpoint} holds the state of optimizer={saved.optimizer.name}, and cannot be resumed with "
            f"optimizer={settings.optimizer.name}; keep that optimizer, or start a new run"
        )
    if fixed:
        raise ValueError(f"{checkpoint} cannot be resumed with a change of {_listed(changes, fixed)}")
    if progress.vocab_size != fresh.vocab_size:
        raise ValueError(f"{checkpoint} has a vocabulary of {progress.vocab_size}, and the data {fresh.vocab_size}")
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
    notes = [f"resuming {checkpoint}", *(f"changed {change}" for change in changes.values())]
    if progress.corpus_tokens != fresh.corpus_tokens:
        notes.append(f"the training data has changed from {progress.corpus_tokens:,} to {fresh.corpus_tokens:,} tokens")
        progress.corpus_tokens = fresh.corpus_tokens
    return Start(checkpoint, progress, notes)
