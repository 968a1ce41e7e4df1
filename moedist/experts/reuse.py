"""`WeightCache`: one layer's GEMM operands, kept from one micro-batch to the next."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moedist.quant.encoded import Operand

SAMPLE_SIZE = 4096
STALE = "an expert weight was changed through .data inside moedist.reuse_weights; update weights outside the block"


@dataclass(frozen=True)
class _Entry:
    forward: Operand
    transposed: Operand | None
    watched: Tensor  # a view of some of the weight's bits
    sample: Tensor  # what they were


class WeightCache:
    """Entries are dropped when a parameter's version moves. Writes through `.data` move none, so each use also
    compares a sample of the weight, on the device, and a difference is an error.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._stamp: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module is not inside the block, and gets no cache."""
        return type(None), ()

    def clear(self) -> None:
        self._entries.clear()

    def expect(self, parameters: tuple[Tensor, Tensor], local: tuple[Tensor, Tensor]) -> None:
        """Forget everything unless these parameters, and their local values, are what the last call saw."""
        stamp = [0 if p.is_inference() else p._version for p in parameters], [w.data_ptr() for w in local]
        if stamp != self._stamp:
            self._stamp = stamp
            self.clear()

    def encode_weight(self, precision: Any, weight: Tensor, keep: bool) -> tuple[Operand, Operand | None]:
        """As `precision.encode_weight`, but what it gives to keep is the transposed operand itself."""
        key = precision, weight.data_ptr()
        entry = self._entries.get(key)
        if entry is None or (keep and entry.transposed is None):
            operand, kept = precision.encode_weight(weight, keep)
            bits = weight.detach().view(torch.int16 if weight.itemsize == 2 else torch.int32)
            watched = _spread_over_experts(bits)
            entry = _Entry(operand, precision.transposed_weight(kept) if keep else None, watched, watched.clone())
            self._entries[key] = entry
        else:
            torch._assert_async((entry.watched == entry.sample).all(), STALE)
        return entry.forward, entry.transposed if keep else None


def _spread_over_experts(weight: Tensor) -> Tensor:
    """A view of about SAMPLE_SIZE values, from rows and columns all over every expert's matrix."""
    side = max(2, int((SAMPLE_SIZE / weight.shape[0]) ** 0.5))
    return weight[:, :: max(1, weight.shape[1] // side), :: max(1, weight.shape[2] // side)]
