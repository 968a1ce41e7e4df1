"""Checks that all ranks have the same settings, or *terms*, so that all raise alike and none is left waiting."""

from collections.abc import Mapping, Sequence
from typing import Any

Terms = Mapping[str, Any]


def flat_terms(values: Terms, prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one with dotted names, leaving out names that start with an underscore."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= flat_terms(value, f"{prefix}{name}.")
        elif not name.startswith("_"):
            flat[prefix + name] = value
    return flat


def check_agreement(by_rank: Sequence[Terms]) -> None:
    for name in dict.fromkeys(name for terms in by_rank for name in terms):
        values = [terms.get(name) for terms in by_rank]
        if any(value != values[0] for value in values):
            shown = ", ".join(map(str, values))
            raise ValueError(f"{name} is [{shown}] by rank; it must be the same on all ranks, even one with no tokens")
