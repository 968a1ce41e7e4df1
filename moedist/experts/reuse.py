"""`WeightCache`: one layer's GEMM operands, kept from one micro-batch to the next."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moedist.experts.precision import Precision
from moedist.experts.weights import Weights

SAMPLE_SIZE = 4096
STALE = (
    "an expert weight was changed inside moedist.reuse_weights in a way that torch does not record, such as through "
    ".data; change weights outside the block"
)


@dataclass(frozen=True)
class _Entry:
    forward: Any
    backward: Any
    weight: Tensor
    watched: Tensor  # a view of a few of the weight's values, as integers
    sample: Tensor  # what they were
    row_sums: Tensor


class WeightCache:
    """Entries are dropped when a weight's version or address moves.

    Some writes move neither, so each use compares a sample of the weight, and `verify` the sums of all its rows. Both
    run on the device without a wait, and a difference is an error.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._stamp: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module is not inside the block, and gets no cache."""
        return type(None), ()

    def clear(self) -> None:
        self._entries.clear()

    def expect(self, weights: Weights) -> None:
        """Forget everything unless these weights are what the last call saw."""
        if (stamp := weights.stamp()) != self._stamp:
            self._stamp = stamp
            self.clear()

    def verify(self, weights: Weights) -> None:
        self.expect(weights)
        for entry in self._entries.values():
            _assert_same(_row_sums(entry.weight), entry.row_sums)

    def encode_weight(self, precision: Precision, weight: Tensor, keep: bool) -> tuple[Any, Any]:
        """As `Flow.encode_weight`, but what it gives to keep has gone through `Flow.reusable`."""
        key = precision, weight.data_ptr()
        entry = self._entries.get(key)
        if entry is None or (keep and entry.backward is None):
            weight = weight.detach()
            operand, kept = precision.forward.encode_weight(weight, keep)
            backward, watched = precision.backward.reusable(kept) if keep else None, _spread_over_experts(weight)
            entry = self._entries[key] = _Entry(operand, backward, weight, watched, watched.clone(), _row_sums(weight))
        else:
            _assert_same(entry.watched, entry.sample)
        return entry.forward, entry.backward if keep else None


def _assert_same(now: Tensor, then: Tensor) -> None:
    torch._assert_async((now == then).all(), STALE)


def _row_sums(weight: Tensor) -> Tensor:
    return weight.sum(-1, dtype=torch.float32).view(torch.int32)


def _spread_over_experts(weight: Tensor) -> Tensor:
    """A view of the bits of about SAMPLE_SIZE values, from all over every expert's matrix."""
    side = max(2, int((SAMPLE_SIZE / weight.shape[0]) ** 0.5))
    bits = weight.view(torch.int16 if weight.itemsize == 2 else torch.int32)
    return bits[..., :: weight.shape[-2] // side | 1, :: weight.shape[-1] // side | 1]
