"""A run's records in TensorBoard and in Weights & Biases. Both are extras, and only the first rank imports them."""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from moedist.runtime.disk import write_whole
from moedist.train.settings import Settings
from moedist.train.settings.schema import tree_of

Writer = Callable[[dict[str, Any]], None]
WANDB_RUN = "wandb.json"


def _scalars(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield a record's scalars, with a curve per layer for lists. Counts per expert are left out."""
    for name, value in record.items():
        if isinstance(value, int | float) and name != "step":
            yield name, value
        elif isinstance(value, list) and not isinstance(value[0], list):
            yield from ((f"{name}/layer_{layer}", each) for layer, each in enumerate(value))


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ValueError("tensorboard=true needs TensorBoard; install moedist with the extra 'tensorboard'") from None
    return SummaryWriter


@contextlib.contextmanager
def _wandb() -> Iterator[Any]:
    """Give the module, and turn its errors into those that the trainer reports in one line."""
    try:
        import wandb
        from wandb.errors import Error  # fails too if all that Python found is a folder of W&B's logs
    except ImportError:
        raise ValueError("wandb=true needs Weights & Biases; install moedist with the extra 'wandb'") from None
    try:
        yield wandb
    except Error as error:
        raise ValueError(f"Weights & Biases: {error}; mend that, or set WANDB_MODE=offline or wandb=false") from None


def check_dashboards(settings: Settings) -> None:
    """Raise if a dashboard lacks its package or a login. W&B would ask for a key, while the other ranks wait."""
    if settings.tensorboard:
        _summary_writer()
    if settings.wandb:
        with _wandb() as wandb:
            needs_login = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
            if needs_login and not wandb.login(prompt=False, verify=False):
                advice = "run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline"
                raise ValueError(f"wandb=true needs a login to Weights & Biases; {advice}")


@contextlib.contextmanager
def tensorboard_writer(run: Path, step: int) -> Iterator[Writer]:
    with _summary_writer()(str(run / "tensorboard"), purge_step=step + 1) as board:

        def write(record: dict[str, Any]) -> None:
            for name, value in _scalars(record):
                board.add_scalar(name, value, record["step"])
            board.flush()

        yield write


@contextlib.contextmanager
def wandb_writer(run: Path, settings: Settings, earlier: Sequence[dict[str, Any]]) -> Iterator[Writer]:
    """Continue the W&B run that has this directory's `earlier` records, or start one that gets them first."""
    continues = bool(earlier) and (run / WANDB_RUN).exists()
    with _wandb() as wandb:
        given = wandb.setup().settings
        name = given.run_name or "/".join(run.parts[-2:])
        identity = {"id": uuid.uuid4().hex[:12], "name": name, "project": given.project or "moedist"}
        try:
            identity = json.loads((run / WANDB_RUN).read_text()) if continues else identity
        except ValueError:
            raise ValueError(f"{run / WANDB_RUN} is damaged; delete it to start another W&B run") from None
        tracked = wandb.init(dir=run, config=tree_of(settings), resume="allow", **identity)

    def write(record: dict[str, Any]) -> None:
        tracked.log(record | dict(_scalars(record)), step=record["step"], commit=True)

    status = 1  # a run that stops early is shown as failed until it is resumed
    try:
        write_whole(
            run / WANDB_RUN,
            json.dumps({"id": tracked.id, "project": identity["project"], "entity": tracked.entity or None}),
        )
        for record in () if continues else earlier:
            write(record)
        yield write
        status = 0
    finally:
        tracked.finish(status)
