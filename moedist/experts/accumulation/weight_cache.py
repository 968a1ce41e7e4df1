"""`WeightCache`: one layer's GEMM operands, kept from one micro-batch to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moedist.experts.accumulation.samples import Sample, unchanged
from moedist.experts.backends.base import Backend
from moedist.experts.sources import Cached
from moedist.experts.weights import Mlp
from moedist.runtime import compat
from moedist.runtime.nested import flatten
from moedist.runtime.precision import without_autocast
from moedist.runtime.replay import recorded

STALE = (
    "an expert weight was changed inside moedist.accumulate or reuse_weights in a way that torch does not record, "
    "such as through .data; change weights outside the block"
)


class _Entry:
    """Both matrices' operands and samples. It keeps the `stored` memory, so that no other weight gets its address."""

    def __init__(self, stored: Sequence[Tensor], mlp: Mlp, backend: Backend[Any, Any], backward: bool):
        self._stored, self._device, self.backward = [each.detach() for each in stored], mlp.up.device, backward
        with without_autocast(self._device):
            self.sources, self.samples = _prepare(mlp.up.detach(), mlp.down.detach(), backend, backward)
        if self._device.type == "cuda":
            self._stream, self._captured = torch.cuda.current_stream(self._device), _capturing()
            self._ready = self._stream.record_event()

    def wait(self) -> None:
        """Let the current stream read the entry: once it is made, and before its memory is used for anything else."""
        if self._device.type != "cuda" or compat.raw_stream(self._device.index) == self._stream.cuda_stream:
            return
        stream = torch.cuda.current_stream(self._device)
        if self._captured == _capturing():  # no event crosses the border of a CUDA graph, whose capture synchronizes
            stream.wait_event(self._ready)
        for tensor in flatten((self.sources, self.samples))[1]:
            tensor.record_stream(stream)


def _capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


class WeightCache:
    """Keeps the operands for each backend until a parameter's version or address changes.

    Some writes change neither, so each use compares a sample of the weights. That runs on the device without a wait,
    and a difference is an error.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Backend[Any, Any], int], _Entry] = {}
        self._stamp: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module is not inside the block, and gets no cache."""
        return type(None), ()

    def clear(self) -> None:
        self._entries.clear()

    def sources(
        self, stored: Sequence[Tensor], mlp: Mlp, backend: Backend[Any, Any], backward: bool
    ) -> tuple[Cached, Cached]:
        """The sources of `mlp`'s matrices, which come from the `stored` parameters. They are made if need be."""
        local = [compat.local_tensor(each) for each in stored]
        stamp = [*map(compat.version_of, (*stored, *local)), *[each.data_ptr() for each in local]]
        if stamp != self._stamp:
            self._stamp = stamp
            self.clear()
        entry = self._entries.get(key := (backend, local[0].data_ptr()))
        # Selective checkpointing must see the same ops in a forward that makes an entry and in its recomputation.
        with compat.without_dispatch_modes():
            if entry is None or (backward and not entry.backward):
                entry = self._entries[key] = _Entry(local, mlp, backend, backward)
            else:
                entry.wait()
                _assert_unchanged(mlp.up, mlp.down, entry.samples)
        return entry.sources


@recorded
def _prepare(
    up: Tensor, down: Tensor, backend: Backend[Any, Any], backward: bool
) -> tuple[tuple[Cached, Cached], tuple[Tensor, Tensor]]:
    sources = Cached.of(up, backend, backward), Cached.of(down, backend, backward)
    return sources, (Sample.of(up).then, Sample.of(down).then)


@recorded
def _assert_unchanged(up: Tensor, down: Tensor, samples: tuple[Tensor, Tensor]) -> None:
    compat.assert_async(unchanged(Sample.of(up, samples[0]), Sample.of(down, samples[1])), STALE)
