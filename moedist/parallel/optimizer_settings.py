"""The optimizers' settings by parameter name. A checkpoint keeps them by group number, and so of one stage only."""

import json
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

Group = dict[str, Any]  # a parameter group, with names as its "params"
# One rank's groups, and the names of the parameters that have had no step. It is made of types that any load takes.
Record = tuple[list[Group], list[str]]
LISTS = "params", "param_names"  # the entries that are not settings


def record_of(groups: Iterable[Group], unstepped: list[str]) -> Record:
    return [{key: _like(value, None) for key, value in group.items()} for group in groups], unstepped


def released_record(groups: list[Group], unstepped: str) -> Record:
    """Build the record for a checkpoint of moedist 0.1.0, which has only the unstepped parameters' positions."""
    names = [name for group in groups for name in group["params"]]
    return groups, [names[place] for place in json.loads(unstepped) if place < len(names)]


class SavedSettings:
    """Looks up the saved settings by parameter name. The first record that has a name counts."""

    def __init__(self, records: Sequence[Record]):
        self._groups: dict[str, Group] = {}
        self.unstepped = set[str]()
        for groups, unstepped in records:
            self.unstepped |= set(unstepped) - self._groups.keys()
            self._groups = {name: group for group in groups for name in group["params"]} | self._groups

    def settings_for(self, own: Group) -> dict[str, Any]:
        """Return the saved values of the settings that this group has."""
        settings = {key: value for key, value in own.items() if key not in LISTS}
        saved = {id(self._groups[name]): name for name in own["params"] if name in self._groups}
        if not saved:
            message = f"the checkpoint has no optimizer settings for {own['params'][0]}, whose group keeps its own"
            warnings.warn(message, stacklevel=2)
            return settings
        first, *others = saved.values()
        found = self._groups[first]
        for name in others:
            if differing := [key for key in settings if found.get(key) != self._groups[name].get(key)]:
                raise ValueError(
                    f"{first} and {name} were saved with different values of {differing[0]}, and are in one group "
                    "now; give the optimizer a group for each"
                )
        return {key: _like(found.get(key, value), value) for key, value in settings.items()}


def _like(value: Any, other: Any) -> Any:
    """Copy a tensor, such as a learning rate may be, to the other's device or else to the CPU."""
    return value.to(getattr(other, "device", "cpu"), copy=True) if isinstance(value, Tensor) else value
