"""Taking the tensors out of nested values and putting them back.

Autograd must be handed each saved tensor by itself, or checkpointing and offloading would not see it.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def _map(value: Any, convert: Callable[[Any], Any]) -> Any:
    if value is Tensor or isinstance(value, Tensor):
        return convert(value)
    if type(value) in (tuple, list):
        return type(value)(_map(item, convert) for item in value)
    if hasattr(value, "__dataclass_fields__"):
        return type(value)(**{name: _map(item, convert) for name, item in vars(value).items()})
    return value


def take_apart(value: Any) -> tuple[Any, list[Tensor]]:
    """Tuples, lists and dataclasses as a skeleton, with the class `Tensor` in each tensor's place, and the tensors."""
    tensors: list[Tensor] = []

    def put_aside(tensor: Tensor) -> type:
        tensors.append(tensor)
        return Tensor

    return _map(value, put_aside), tensors


def put_together(skeleton: Any, tensors: Iterable[Tensor]) -> Any:
    remaining = iter(tensors)
    return _map(skeleton, lambda _: next(remaining))
