"""`TextFields`: how a frozen dataclass of plain values enters a compiled graph, which takes text but no objects."""

import ast
import functools
from typing import Any, Self


class TextFields:
    """A base class that keeps a dataclass's fields as the text of a dict, from which `_from_text` rebuilds it."""

    _text: str

    def __post_init__(self: Any) -> None:
        # `torch.compile` can trace this way of writing a dict's literal.
        values = [(name, getattr(self, name)) for name in type(self).__dataclass_fields__]
        items = [f"{name!r}: {repr(value) if isinstance(value, str) else value}" for name, value in values]
        object.__setattr__(self, "_text", "{" + ", ".join(items) + "}")

    @classmethod
    @functools.cache
    def _from_text(cls, text: str) -> Self:
        return cls(**ast.literal_eval(text))
