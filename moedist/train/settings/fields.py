"""What the dataclasses of the settings share: marks, checks and paths, and `Target`."""

import glob
import os
from dataclasses import dataclass, field
from typing import Any

VERBATIM = {"verbatim": True}  # marks a path or a name of the user's, whose spelling is kept


def check_optional(prefix: str, settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{prefix}{name}={value!r} must be an integer of at least 1, or null")


def absolute(path: str, may_be_pattern: bool = False) -> str:
    path = os.path.expanduser(path)
    is_pattern = may_be_pattern and glob.escape(path) != path and not os.path.lexists(path)
    return os.path.abspath(os.path.join(glob.escape(os.getcwd()), path) if is_pattern else path)


@dataclass(frozen=True, kw_only=True)
class Target:
    """A user's own class or function, by its dotted path, and the keyword arguments that it is to get."""

    _target_: str | None = field(default=None, metadata=VERBATIM)
    args: dict[str, Any] | None = None

    def check_target(self, group: str) -> None:
        if self.args and not self._target_:
            raise ValueError(f"{group}.args has {min(self.args)} for a class of your own; name it as {group}._target_")
