"""Rank 0 alone writes a checkpoint or an adapter's files. If the model is sharded, the other ranks wait for it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor


def is_writer() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def check_has_values(tensors: Mapping[str, Tensor]) -> None:
    if empty := [name for name, value in tensors.items() if value.is_meta]:
        raise ValueError(f"{empty[0]} is on the meta device or offloaded, and has no values to save")


@contextlib.contextmanager
def sharing_outcome(
    what: str, sharded: bool, report: dict[str, Any] | None = None, gathers: Iterable[object] = ()
) -> Iterator[None]:
    """Wrap rank 0's save of `what`. If it is `sharded`, all ranks wait for the block's end, and raise if it has failed.

    report: a dict that rank 0 fills in the block. The other ranks get its entries.
    gathers: an iterator of collectives. Each rank runs those that the block has left, so that none waits forever.
    """
    if not sharded:
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    for _ in gathers:
        pass
    message: list[Any] = [None if failure is None else f"{type(failure).__name__}: {failure}", report]
    dist.broadcast_object_list(message, 0)
    if failure is not None:
        raise failure
    if message[0] is not None:
        raise RuntimeError(f"rank 0 could not save {what}: {message[0]}")
    if report is not None:
        report.update(message[1])
