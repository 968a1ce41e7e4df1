"""Taking the tensors out of typed values, and putting them back.

Autograd must be handed each saved tensor by itself, or checkpointing and offloading would not see it, and a custom op
takes only flat lists. What remains of a value is its *skeleton*: the same tuples, lists and dataclasses, with a `Slot`
in each tensor's place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PLAIN = frozenset({type(None), bool, int, str, range, torch.dtype})  # common leaves, which are ruled out first


class Slot(int):
    """Where in the flat list a skeleton's leaf is."""


def like(sequence: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """A list, tuple or named tuple of the same type, with these items."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def is_record(value: Any) -> bool:
    """Whether the value is an instance of a dataclass. `dataclasses.is_dataclass` also takes the class itself."""
    return hasattr(type(value), "__dataclass_fields__")


def _map(value: Any, kinds: Any, convert: Callable[[Any], Any]) -> Any:
    """`value` with its leaves of these kinds converted. A dataclass that holds none is not copied."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, kinds):
        return convert(value)
    if isinstance(value, (tuple, list)):
        return like(value, [_map(item, kinds, convert) for item in value])
    if is_record(value):
        fields = {name: _map(item, kinds, convert) for name, item in vars(value).items()}
        if any(new is not old for new, old in zip(fields.values(), vars(value).values(), strict=True)):
            return type(value)(**fields)
    return value


def flatten(
    value: Any, kinds: Any = Tensor, known: Sequence[Any] = (), slot: type[int] = Slot
) -> tuple[Any, list[Any]]:
    """The skeleton and the leaves. A leaf is listed once however often it occurs, and the list starts with `known`."""
    leaves = list(known)
    slots = {id(leaf): slot(index) for index, leaf in enumerate(leaves)}

    def take(leaf: Any) -> int:
        if id(leaf) not in slots:
            slots[id(leaf)] = slot(len(leaves))
            leaves.append(leaf)
        return slots[id(leaf)]

    return _map(value, kinds, take), leaves


def unflatten(skeleton: Any, leaves: Sequence[Any], slot: type[int] = Slot) -> Any:
    return _map(skeleton, slot, leaves.__getitem__)
