"""Checks that all ranks have the same settings, or *terms*, so that all raise alike and none is left waiting."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

Terms = Mapping[str, Any]


def flat_terms(values: Terms, prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one with dotted names, leaving out names that start with an underscore."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= flat_terms(value, f"{prefix}{name}.")
        elif not name.startswith("_"):
            flat[prefix + name] = value
    return flat


def check_agreement(by_rank: Sequence[Terms]) -> None:
    for name in dict.fromkeys(name for terms in by_rank for name in terms):
        values = [terms.get(name) for terms in by_rank]
        if any(value != values[0] for value in values):
            shown = ", ".join(map(str, values))
            raise ValueError(f"{name} is [{shown}] by rank; it must be the same on all ranks, even one with no tokens")


def of_all_ranks(value: Any, mesh: DeviceMesh | None) -> list[Any]:
    """Each rank's value, or without a mesh this process's."""
    values = [value]
    for group in reversed(mesh.get_all_groups()) if mesh is not None else ():
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, values, group)
        values = [value for part in gathered for value in part]
    return values


def of_each_rank(own: Any) -> list[Any]:
    """Gather a value from each rank of the default process group, or without one return only this process's."""
    values: list[Any] = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, own)
    return values


@contextlib.contextmanager
def raising_together(mesh: DeviceMesh | None) -> Iterator[None]:
    """If this block raises a ValueError or an OSError on any rank, it raises on all. It must not communicate."""
    try:
        yield
    except (ValueError, OSError) as error:
        of_all_ranks(str(error), mesh)
        raise
    for message in filter(None, of_all_ranks(None, mesh)):
        raise ValueError(f"on another rank, {message}")
