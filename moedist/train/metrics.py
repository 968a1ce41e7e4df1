"""A run's records: a JSON object for each logged step, and the same in TensorBoard."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moedist.runtime.disk import write_whole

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


def _scalars(record: Record) -> Iterator[tuple[str, float]]:
    """Yield a record's scalars for TensorBoard, with a curve per layer for lists. Counts per expert are left out."""
    for name, value in record.items():
        if isinstance(value, int | float) and name != "step":
            yield name, value
        elif isinstance(value, list) and not isinstance(value[0], list):
            yield from ((f"{name}/layer_{layer}", each) for layer, each in enumerate(value))


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ValueError("tensorboard=true needs TensorBoard; install moedist with the extra 'tensorboard'") from None
    return SummaryWriter


class Metrics:
    """The first rank's log writer. On resuming, records after `step` are moved aside, so that steps only rise."""

    def __init__(self, run: Path, step: int, tensorboard: bool):
        lines, kept = _lines(run), sum(record["step"] <= step for record in read_records(run))
        if later := lines[kept:]:
            with open(run / DISCARDED, "a", encoding="utf-8") as file:
                file.write("".join(later).removesuffix("\n") + "\n")
        write_whole(run / NAME, "".join(lines[:kept]))
        self._path = run / NAME
        self._board = summary_writer()(str(run / "tensorboard"), purge_step=step + 1) if tensorboard else None

    def write(self, record: Record) -> None:
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        if self._board is not None:
            for name, value in _scalars(record):
                self._board.add_scalar(name, value, record["step"])
            self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
