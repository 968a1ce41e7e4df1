"""`Script`: the source of one recording, and the function that it compiles to.

The function takes the recorded function's arguments, and returns MISS unless they pass its checks. Its names are `a`
for arguments and their parts, `t` for tensors and `p` for their addresses, `s` for the sizes that it reads and `n` for
those that it computes, and `c` for constants.
"""

import itertools
import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moedist.runtime import compat
from moedist.runtime.nested import is_record

MISS = object()
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_TENSOR_NUMBERS = re.compile(r"\b[tp](\d+)\b")
_scripts = itertools.count()


class Step(NamedTuple):
    """One statement. A step that only makes the tensors in `makes` is left out if nothing reads them."""

    code: str
    makes: Sequence[str] = ()


class Script:
    """The checks and steps of one recording, with names for the tensors, sizes and constants that they use."""

    def __init__(self) -> None:
        self.checks: list[str] = []
        self.steps: list[Step] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self._sizes: dict[str, tuple[str, Any]] = {}
        self._tensors: dict[int, tuple[str, Tensor]] = {}
        self._numbers = itertools.count()

    def new_name(self, letter: str) -> str:
        return f"{letter}{next(self._numbers)}"

    def require(self, condition: str) -> None:
        self.checks.append(f"if not ({condition}): return MISS")

    def add(self, code: str, makes: Sequence[str] = ()) -> None:
        self.steps.append(Step(code, makes))

    def name_tensor(self, tensor: Tensor, name: str | None = None) -> str:
        self._tensors[id(tensor)] = name or self.new_name("t"), tensor
        return self._tensors[id(tensor)][0]

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def expression(self, value: Any) -> str:
        """Code that gives this value, with real tensors and sizes in place of the fake and symbolic ones."""
        if isinstance(value, Tensor):
            if not self.knows(value):
                raise TypeError("it uses a tensor that is not among its arguments")
            return self._tensors[id(value)][0]
        if isinstance(value, SYMBOLIC):
            return self._sizes.setdefault(str(value), (f"n{len(self._sizes)}", value))[0]
        if not _differs_between_calls(value):
            return self.constant(value)
        if isinstance(value, (tuple, list)):
            items = self.listed(value)
            if type(value) in (tuple, list):
                return f"({items})" if type(value) is tuple else f"[{items}]"
            return f"{self.constant(type(value))}({items if hasattr(value, '_fields') else f'({items})'})"
        fields = value if isinstance(value, dict) else vars(value)
        entries = "{" + ", ".join(f"{name!r}: {self.expression(item)}" for name, item in fields.items()) + "}"
        return entries if fields is value else f"{self.constant(instance_of)}({self.constant(type(value))}, {entries})"

    def listed(self, values: Sequence[Any]) -> str:
        return "".join(f"{self.expression(value)}, " for value in values)

    def compile(
        self, title: str, parameters: Sequence[str], opening: Sequence[str], result: str, within: str | None = None
    ) -> Callable[..., Any]:
        """The function: the checks, the sizes, `opening`, the steps in the context `within`, and `return result`."""
        sizes = [f"{name} = {compat.python_for(size)}" for name, size in self._sizes.values()]
        given = set(_TENSOR_NUMBERS.findall("\n".join(self.checks)))
        steps = [*_with_early_frees(self.steps, given, result), f"return {result}"]
        if within is not None:
            steps = [f"with {within}:", *(f"    {line}" for line in steps)]
        body = [*self.checks, *sizes, *opening, *steps]
        source = "\n    ".join([f"def replay({', '.join(parameters)}):", *body]) + "\n"
        file = f"<moedist replay {next(_scripts)}: {title}>"
        linecache.cache[file] = len(source), None, source.splitlines(True), file  # for tracebacks and `inspect`
        names = {"MISS": MISS, **compat.NAMES_IN_SIZES, **dict(self._constants.values())}
        exec(compile(source, file, "exec"), names)
        return names["replay"]


def _differs_between_calls(value: Any) -> bool:
    """Whether a call needs its own copy: the value holds a tensor or a symbol, or the caller could change it."""
    if isinstance(value, (Tensor, list, dict, *SYMBOLIC)):
        return True
    if isinstance(value, tuple):
        return any(map(_differs_between_calls, value))
    if is_record(value):
        return not value.__dataclass_params__.frozen or any(map(_differs_between_calls, vars(value).values()))
    return False


def instance_of(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass, without the checks of its constructor, which these fields have passed already."""
    instance: Any = object.__new__(kind)
    instance.__dict__.update(fields)
    return instance


def _with_early_frees(steps: Sequence[Step], given: set[str], result: str) -> list[str]:
    """The steps that matter, with each tensor dropped after the last one that uses it or its address."""
    lines, needed = [], set(_TENSOR_NUMBERS.findall(result))
    for step in reversed(steps):
        if step.makes and not any(name[1:] in needed for name in step.makes):
            continue
        used = set(_TENSOR_NUMBERS.findall(step.code))
        lines += [*_dropping(used - needed), *reversed(step.code.split("\n"))]
        needed |= used
    return [*_dropping(given - needed), *reversed(lines)]


def _dropping(numbers: set[str]) -> list[str]:
    return [f"del {', '.join(f't{number}' for number in sorted(numbers))}"] if numbers else []
