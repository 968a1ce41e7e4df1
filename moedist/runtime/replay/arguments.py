"""`Arguments`: fake copies of a call's arguments, and the checks that make another call the same to the function.

A tensor's first dimension, the strides of a sliced or transposed matrix, and each integer become symbols, unless they
are 0 or 1. Whatever else the function could learn without reading the device must be the same: types, dtypes, other
dimensions and strides, and addresses modulo 16.
"""

import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moedist.runtime import compat
from moedist.runtime.nested import Slot, is_record, like
from moedist.runtime.replay.script import Script, instance_of

ALIGNMENT = 16
TENSOR_TYPES = frozenset({Tensor, nn.Parameter})
CONSTANT_TYPES = type(None), int, float, str, bytes, range, type, enum.Enum, torch.dtype, torch.device


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)) or is_record(value):
        for item in value if isinstance(value, (tuple, list)) else vars(value).values():
            yield from leaves(item)
    else:
        yield value


def can_be_checked(leaf: Any) -> bool:
    """Whether a recording can tell that a later argument will act as this one does.

    It cannot for a function, or for a tensor subclass that handles ops itself. Those could do something else each time.
    """
    return compat.is_ordinary(leaf) if isinstance(leaf, Tensor) else isinstance(leaf, CONSTANT_TYPES)


def _is_description(value: Any) -> bool:
    """Whether the value is immutable and holds no tensors, as a recipe is. Its integers then stay constants."""
    if is_record(value):
        return value.__dataclass_params__.frozen and all(map(_is_description, vars(value).values()))
    if isinstance(value, tuple):
        return all(map(_is_description, value))
    return isinstance(value, CONSTANT_TYPES) and not isinstance(value, Slot)


class Arguments:
    """Makes the fake arguments of one recording, and adds to its script the checks that later arguments must pass."""

    def __init__(self, script: Script, fake_mode: Any):
        self._script, self._fake_mode = script, fake_mode
        self.tensors: dict[int, Tensor] = {}
        self._parts: list[str] = []
        self._changeable: dict[int, tuple[str, Any, Any]] = {}  # each one's name, its copy, and what that held at first

    def copy(self, value: Any, name: str) -> Any:
        """The fake copy of the value, which the script has under this name."""
        script = self._script
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if value is None or type(value) is bool:
            script.require(f"{name} is {value}")
            return value
        kind = f"type({name}) is {script.constant(type(value))}"
        if type(value) is int:
            script.require(kind)
            return self._size(value, name)
        has_sizes = isinstance(value, tuple) and int in map(type, leaves(value))
        if isinstance(value, Slot) or (_is_description(value) and not has_sizes):
            script.require(f"{name} is {script.constant(value)} or {kind} and {name} == {script.constant(value)}")
            return value
        if id(value) in self._changeable:
            first, copy, _ = self._changeable[id(value)]
            script.require(f"{name} is {first}")
            return copy
        if isinstance(value, (tuple, list)):
            script.require(f"{kind} and len({name}) == {len(value)}")
            items = self._copies(list(value), name)
            if isinstance(value, list):
                self._changeable[id(value)] = name, items, list(items)
                return items
            return like(value, items)
        script.require(kind)
        items = self._copies(list(vars(value).values()), "".join(f"{name}.{field}, " for field in vars(value)))
        copy = instance_of(type(value), dict(zip(vars(value), items, strict=True)))
        if not value.__dataclass_params__.frozen:
            self._changeable[id(value)] = name, copy, dict(vars(copy))
        return copy

    def repeat_changes(self) -> list[str]:
        """Add the steps that change the real arguments as the function changed the copies, and return the first ones.

        What changes is emptied first, and no part of an argument keeps a name, so that tensors can be freed early.
        """
        script, opening, kept = self._script, [], set()
        for name, copy, before in self._changeable.values():
            if isinstance(copy, list):
                if list(map(id, copy)) != list(map(id, before)):
                    opening.append(f"{name}.clear()")
                    if copy:
                        kept.add(name)
                        script.add(f"{name}.extend({script.expression(copy)})")
                continue
            for field, item in vars(copy).items():
                if item is not before[field]:
                    opening.append(f"{name}.{field} = None")
                    if item is not None:
                        kept.add(name)
                        script.add(f"{name}.{field} = {script.expression(item)}")
        parts = [name for name in self._parts if name not in kept]
        return [*opening, f"del {', '.join(parts)}"] if parts else opening

    def _copies(self, values: list[Any], source: str) -> list[Any]:
        names = [self._script.new_name("a") for _ in values]
        if names:
            self._script.checks.append(f"{', '.join(names)}, = {source}")
        self._parts += names
        return [self.copy(value, name) for value, name in zip(values, names, strict=True)]

    def _size(self, value: int, source: str) -> Any:
        if value < 2:
            self._script.require(f"{source} == {value}")
            return value
        size = compat.new_symbol(self._fake_mode, value, self._script.new_name("size"))
        self._script.checks.append(f"{size} = {source}")
        self._script.require(f"{size} >= 2")
        return size

    def _tensor(self, real: Tensor, source: str) -> Tensor:
        script = self._script
        if (fake := self.tensors.get(id(real))) is not None:
            script.require(f"{source} is {script.expression(fake)}")
            return fake
        name, offset = script.new_name("t"), real.data_ptr() % ALIGNMENT
        types = TENSOR_TYPES if type(real) in TENSOR_TYPES else {type(real)}
        # The strides of `x[:, -1]` and of `x.T` change with a sequence's length.
        varying = real.ndim in (1, 2) and real.stride() != (*real.shape[1:], 1)
        layout = f"ndim == {real.ndim}" if varying else f"stride() == {real.stride()}"
        script.require(
            f"type({source}) in {script.constant(types)} and {source}.dtype is {script.constant(real.dtype)} "
            f"and {source}.{layout} and {source}.get_device() == {real.get_device()}"
        )
        script.checks.append(f"{name} = {source}; p{name[1:]} = {name}.data_ptr(); shape = {name}.shape")
        fixed = [f"shape[{axis}] == {size}" for axis, size in enumerate(real.shape) if axis]
        script.require(" and ".join([*fixed, f"p{name[1:]} % {ALIGNMENT} == {offset}"]))
        shape = [self._size(real.shape[0], "shape[0]"), *real.shape[1:]] if real.ndim else []
        strides = [
            self._size(stride, f"{name}.stride({axis})") if varying else stride
            for axis, stride in enumerate(real.stride())
        ]
        with self._fake_mode:
            fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            if offset:
                longer = fake.new_empty(ALIGNMENT + fake.untyped_storage().nbytes() // real.itemsize)
                fake = longer.as_strided(shape, strides, offset // real.itemsize)
        script.name_tensor(fake, name)
        self.tensors[id(real)] = fake
        return fake
