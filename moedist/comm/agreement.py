"""Checks that all ranks have the same settings, or *terms*, so that all raise alike and none is left waiting."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moedist.runtime import compat

Terms = Mapping[str, Any]
TERMS_BYTES = 256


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


@functools.cache
def encode_values(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Encode values as a fixed number of int32 words. It is cached, because a copy to the device is a host sync."""
    text = json.dumps(values, default=str).encode().ljust(TERMS_BYTES)
    assert len(text) == TERMS_BYTES
    return torch.frombuffer(bytearray(text), dtype=torch.int32).to(device)


def check_encoded(names: Sequence[str], words: Tensor) -> None:
    """Raise unless each rank's row of `words` holds the same values. On a GPU this is a device-side assertion."""
    same = (words == words[:1]).all()
    if not words.is_cpu:
        compat.assert_async(same, "moedist: ranks differ in recipe, sizes, k, dtype, exchange or need for a gradient")
    elif not same:
        check_agreement([dict(zip(names, json.loads(row.numpy().tobytes()), strict=False)) for row in words])
