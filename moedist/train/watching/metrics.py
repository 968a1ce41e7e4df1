"""A run's records: a JSON object for each logged step, and the same on any dashboard."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moedist.runtime.disk import write_whole
from moedist.train.settings import Settings
from moedist.train.watching.dashboards import Writer, tensorboard_writer, wandb_writer

NAME, DISCARDED = "metrics.jsonl", "metrics.discarded.jsonl"
Record = dict[str, Any]


def _lines(run: Path) -> list[str]:
    return (run / NAME).read_text(encoding="utf-8").splitlines(keepends=True) if (run / NAME).exists() else []


def read_records(run: Path) -> list[Record]:
    """Read a run's records, leaving out a last line that is still being written or that a crash cut short."""
    records = []
    for number, line in enumerate(_lines(run), 1):
        try:
            if line.endswith("\n"):
                records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"{run / NAME}, line {number}: not JSON ({error.msg})") from None
    return records


@contextlib.contextmanager
def record_writer(run: Path, step: int, settings: Settings) -> Iterator[Writer]:
    """Give the first rank its function for records. Any from after `step` are moved aside, so that steps only rise."""
    lines, kept = _lines(run), [record for record in read_records(run) if record["step"] <= step]
    if later := lines[len(kept) :]:
        with open(run / DISCARDED, "a", encoding="utf-8") as file:
            file.write("".join(later).removesuffix("\n") + "\n")
    write_whole(run / NAME, "".join(lines[: len(kept)]))
    with contextlib.ExitStack() as scope:
        dashboards = [scope.enter_context(tensorboard_writer(run, step))] if settings.tensorboard else []
        dashboards += [scope.enter_context(wandb_writer(run, settings, kept))] if settings.wandb else []

        def write(record: Record) -> None:
            with open(run / NAME, "a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
            for dashboard in dashboards:
                dashboard(record)

        yield write
