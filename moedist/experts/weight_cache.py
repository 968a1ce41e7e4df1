"""`WeightCache`: one layer's GEMM operands, kept from one micro-batch to the next."""

from typing import Any

import torch
from torch import Tensor

from moedist.experts.backends.base import Backend
from moedist.experts.samples import Sample, unchanged
from moedist.experts.sources import Cached
from moedist.experts.weights import RankShare
from moedist.runtime import compat
from moedist.runtime.nested import flatten
from moedist.runtime.precision import without_autocast
from moedist.runtime.replay import recorded

STALE = (
    "an expert weight was changed inside moedist.reuse_weights in a way that torch does not record, such as through "
    ".data; change weights outside the block"
)


class _Entry:
    """One matrix's operands, and what shows whether the matrix has changed since they were made."""

    def __init__(self, weight: Tensor, backend: Backend[Any, Any], backward: bool):
        self.weight, self.backward = weight.detach(), backward
        with without_autocast(weight.device):
            self.source = Cached.of(self.weight, backend, backward)
        self.sample, self.row_sums = Sample.of(self.weight), _row_sums(self.weight)
        if weight.is_cuda:
            self._stream, self._captured = torch.cuda.current_stream(weight.device), _capturing()
            self._ready = self._stream.record_event()

    def wait(self) -> None:
        """Let the current stream read the entry: once it is made, and before its memory is used for anything else."""
        if not self.weight.is_cuda or compat.raw_stream(self.weight.get_device()) == self._stream.cuda_stream:
            return
        stream = torch.cuda.current_stream(self.weight.device)
        if self._captured == _capturing():  # no event crosses the border of a CUDA graph, whose capture synchronizes
            stream.wait_event(self._ready)
        for tensor in flatten((self.source, self.sample.then, self.row_sums))[1]:
            tensor.record_stream(stream)


def _capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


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

    def sources(self, share: RankShare, backend: Backend[Any, Any], backward: bool) -> tuple[Cached, Cached]:
        """The sources of the up and the down matrix, which are made now if they are not there."""
        self._expect(share)
        up, down = self._entry(share.local.up, backend, backward), self._entry(share.local.down, backend, backward)
        _assert_unchanged(up.sample, down.sample)
        return up.source, down.source

    def verify(self, share: RankShare) -> None:
        self._expect(share)
        for entry in self._entries.values():
            entry.wait()
            compat.assert_async((_row_sums(entry.weight) == entry.row_sums).all(), STALE)

    def _expect(self, share: RankShare) -> None:
        """Forget everything unless these weights are what the last call saw."""
        if (stamp := share.stamp()) != self._stamp:
            self._stamp = stamp
            self.clear()

    def _entry(self, weight: Tensor, backend: Backend[Any, Any], backward: bool) -> _Entry:
        key = backend, weight.data_ptr()
        entry = self._entries.get(key)
        if entry is None or (backward and not entry.backward):
            entry = self._entries[key] = _Entry(weight, backend, backward)
        else:
            entry.wait()
        return entry


@recorded
def _assert_unchanged(up: Sample, down: Sample) -> None:
    compat.assert_async(unchanged(up, down), STALE)


def _row_sums(weight: Tensor) -> Tensor:
    return weight.sum(-1, dtype=torch.float32).view(torch.int32)
