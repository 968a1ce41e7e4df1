"""Finished or running runs, grouped by their settings, and the table of their validation losses."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moedist.train.settings import BOOKKEEPING
from moedist.train.settings.schema import values_of
from moedist.train.settings.settings_file import read_settings
from moedist.train.watching import metrics
from moedist.train.watching.metrics import Record, read_records

Curve = dict[int, Any]


@dataclass(frozen=True)
class Variant:
    """Runs that differ in their seed alone. The label has the recipe, and what else differs from the first."""

    label: str
    by_seed: dict[int, list[Record]]

    def curves(self, name: str) -> dict[int, Curve]:
        """Return one metric's values by seed, and then by step."""
        return {
            seed: {each["step"]: each[name] for each in records if name in each}
            for seed, records in self.by_seed.items()
        }

    def gaps(self, reference: "Variant") -> dict[int, Curve]:
        """Return how far the validation loss is above the reference's at the same seed and step, in percent."""
        ours, theirs = self.curves("validation_loss"), reference.curves("validation_loss")
        return {
            seed: {step: 100 * (loss / theirs[seed][step] - 1) for step, loss in curve.items() if step in theirs[seed]}
            for seed, curve in ours.items()
            if seed in theirs
        }


def across_seeds(curves: dict[int, Curve]) -> dict[int, list[Any]]:
    """At each step, the values of the seeds that have reached it."""
    steps = sorted({step for curve in curves.values() for step in curve})
    return {step: [curve[step] for curve in curves.values() if step in curve] for step in steps}


def _runs(paths: Sequence[Path]) -> list[Path]:
    runs = []
    for path in paths:
        files = [path] if path.name == metrics.NAME and path.is_file() else path.rglob(metrics.NAME)
        found = [file.parent for file in files if read_records(file.parent)]
        if not found:
            raise ValueError(f"{path} holds no {metrics.NAME} with a record; name a run's directory, or one above it")
        runs += sorted(found, key=lambda run: [part.zfill(9) for part in run.parts])  # a sweep's 10 comes after its 9
    return list({run.resolve(): run for run in runs}.values())


def read_variants(paths: Sequence[Path]) -> list[Variant]:
    """Read all runs in or under `paths`, in that order, and group those that differ only in their seed."""
    runs = {run: values_of(read_settings(run)) for run in _runs(paths)}
    first = next(iter(runs.values()))
    variants: dict[str, Variant] = {}
    for run, values in runs.items():
        keys = (key for key in values if key not in ("seed", "recipe.name") and not key.startswith(BOOKKEEPING))
        differing = (f"{key}={values[key]}" for key in keys if values[key] != first.get(key))
        label = " ".join([values["recipe.name"], *differing])
        if label in variants and values["seed"] in variants[label].by_seed:  # a repeat, or another rank count
            label = f"{label} ({run})"
        variants.setdefault(label, Variant(label, {})).by_seed[values["seed"]] = read_records(run)
    return list(variants.values())


def _spread(values: Sequence[float], style: str) -> str:
    deviation = f" ± {statistics.stdev(values):{style.lstrip('+')}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{style}}{deviation}"


def loss_table(variants: Sequence[Variant]) -> str:
    """Tabulate each variant's last validation loss in Markdown. ± is the standard deviation over seeds."""
    rows = [["Run", "Seeds", "Step", "Validation loss", f"Over {variants[0].label}, %", "By seed"], ["---"] * 6]
    for variant in variants:
        losses, gaps = across_seeds(variant.curves("validation_loss")), across_seeds(variant.gaps(variants[0]))
        step = max(losses, default=0)
        short = [str(seed) for seed, curve in variant.curves("validation_loss").items() if step not in curve]
        seeds = f"{len(variant.by_seed) - len(short)}" + (f"; {', '.join(short)} did not get there" if short else "")
        row = [variant.label, seeds, str(step or ""), _spread(losses[step], ".4f") if step else ""]
        gap = gaps.get(step) if variant is not variants[0] else None
        rows.append([*row, *((_spread(gap, "+.2f"), " ".join(f"{each:+.2f}" for each in gap)) if gap else ("", ""))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
