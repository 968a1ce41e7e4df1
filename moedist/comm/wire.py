"""Packing tokens into rows of bytes, and the package's only call of all-to-all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.quant.qtensor import QTensor
from moedist.runtime.profiling import profile_range
from moedist.runtime.sizes import round_up

# A matrix of tokens in the form in which it is sent and saved: a tensor, or a `QTensor` with a global scale per row.
Rows = TypeVar("Rows", bound=Tensor | QTensor)

_bytes_sent = 0


def bytes_sent() -> int:
    """The bytes that this process has handed to expert all-to-alls so far. Its rows to itself do not count."""
    return _bytes_sent


class Transfer:
    """An all-to-all that is under way. It sends `send[r]` consecutive rows to each rank r."""

    def __init__(self, rows: Tensor, send: Sequence[int], receive: Sequence[int], group: dist.ProcessGroup):
        global _bytes_sent
        _bytes_sent += (sum(send) - send[group.rank()]) * rows.shape[1] * rows.itemsize
        self._received = rows.new_empty(sum(receive), rows.shape[1])
        self._work = dist.all_to_all_single(self._received, rows, list(receive), list(send), group, async_op=True)

    @profile_range("wait")
    def wait(self) -> Tensor:
        """Return the rows received, in rank order. On a GPU it is the stream that waits, and not the host."""
        assert self._work is not None
        self._work.wait()
        self._work = None  # frees the rows that were sent
        return self._received


def fields_of(rows: Tensor | QTensor) -> list[Tensor]:
    """The tensors that have one row per token: the values, or the codes, the plain scales and the outer scales."""
    if isinstance(rows, Tensor):
        return [rows]
    assert rows.outer == "row" and rows.outer_scale is not None
    return [rows.codes, rows.plain_scales(), rows.outer_scale]


def rows_from(fields: Sequence[Tensor], like: Rows) -> Rows:
    """Undo `fields_of`, for any number of rows in the form of `like`."""
    if not isinstance(like, QTensor):
        return cast(Rows, fields[0])
    return replace(like, codes=fields[0], scales=fields[1], outer_scale=fields[2], layout="plain", groups=None)


def _width(field: Tensor) -> int:
    return math.prod(field.shape[1:]) * field.itemsize


def _starts(fields: Sequence[Tensor]) -> list[int]:
    """Where each field starts in a row, aligned to its element, and last the row's length, aligned for wide loads."""
    starts, end = [], 0
    for field in fields:
        starts.append(round_up(end, field.itemsize))
        end = starts[-1] + _width(field)
    return [*starts, round_up(end, 16)]


def unpack_rows(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Split uint8 `rows` into fields: strided views with the dtypes and trailing shapes of `like`."""
    return [
        rows.view(field.dtype)[:, start // field.itemsize]
        if field.ndim == 1
        else rows.view(field.dtype).narrow(1, start // field.itemsize, field.shape[1])
        for field, start in zip(like, _starts(like), strict=False)
    ]


def pack_rows(fields: Sequence[Tensor]) -> Tensor:
    """Pack fields [R] or [R, ·] of any dtypes side by side into uint8 rows. Gaps are zero."""
    starts = _starts(fields)
    parts = []
    for field, start, following in zip(fields, starts, starts[1:], strict=False):
        flat = field.contiguous().as_strided([field.numel()], [1])  # a lone element may have any stride
        parts.append(flat.view(torch.uint8).view(len(field), _width(field)))
        if gap := following - start - _width(field):
            parts.append(parts[-1].new_zeros(len(field), gap))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
