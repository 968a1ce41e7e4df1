"""`TextFields`: how a frozen dataclass of plain values enters a compiled graph, which takes text but no objects."""

import ast
import functools
from typing import Any, Self


class TextFields:
    _text: str

    def __post_init__(self: Any) -> None:
        # A dict's literal, written in a way that `torch.compile` can trace.
        values = [(name, getattr(self, name)) for name in type(self).__dataclass_fields__]
        items = [f"{name!r}: {repr(value) if isinstance(value, str) else value}" for name, value in values]
        object.__setattr__(self, "_text", "{" + ", ".join(items) + "}")

    @classmethod
    @functools.cache
    def _from_text(cls, text: str) -> Self:
        return cls(**ast.literal_eval(text))
