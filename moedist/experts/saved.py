"""Saving dataclasses through `save_for_backward`, so that checkpointing and offloading see every tensor."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


class _Slot(int):
    """Stands for the saved tensor of this index."""


def _map(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, tuple):
        return tuple(_map(item, kind, convert) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{name: _map(item, kind, convert) for name, item in vars(value).items()})
    return value


def save(ctx: Any, *values: Any) -> None:
    """Keep `values`: tensors, and tuples and dataclasses that hold them."""
    tensors: list[Tensor] = []

    def put_aside(tensor: Tensor) -> _Slot:
        tensors.append(tensor)
        return _Slot(len(tensors) - 1)

    ctx.skeleton = _map(values, Tensor, put_aside)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> tuple[Any, ...]:
    return _map(ctx.skeleton, _Slot, ctx.saved_tensors.__getitem__)
