"""`JsonFields`: how a frozen dataclass of plain values passes through a custom op, which takes no objects."""

import functools
import json
from typing import Any, Self


class JsonFields:
    _json: str

    def __post_init__(self: Any) -> None:
        # Made now, so that `torch.compile` finds a constant and need not trace the making of it.
        object.__setattr__(self, "_json", json.dumps(vars(self)))

    @classmethod
    @functools.cache
    def _from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
