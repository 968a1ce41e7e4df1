"""Rows of bytes, and the only call of all-to-all."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.sizes import round_up

_bytes_sent = 0


def bytes_sent() -> int:
    """The bytes that this process has handed to expert all-to-alls so far. Its rows to itself do not count."""
    return _bytes_sent


def all_to_all(rows: Tensor, send: Sequence[int], receive: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Send `send[r]` consecutive rows to each rank r, and return those received, in rank order."""
    global _bytes_sent
    _bytes_sent += (sum(send) - send[group.rank()]) * rows.shape[1] * rows.itemsize
    out = rows.new_empty(sum(receive), rows.shape[1])
    dist.all_to_all_single(out, rows, list(receive), list(send), group=group)
    return out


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
    """The fields of uint8 `rows`, as strided views with the dtypes and trailing shapes of `like`."""
    return [
        rows.view(field.dtype)[:, start // field.itemsize]
        if field.ndim == 1
        else rows.view(field.dtype).narrow(1, start // field.itemsize, field.shape[1])
        for field, start in zip(like, _starts(like), strict=False)
    ]


def pack_rows(fields: Sequence[Tensor]) -> Tensor:
    """Fields [R] or [R, ·] of any dtypes, side by side as uint8 rows. Gaps are zero."""
    starts = _starts(fields)
    parts = []
    for field, start, following in zip(fields, starts, starts[1:], strict=False):
        flat = field.contiguous().as_strided([field.numel()], [1])  # a lone element may have any stride
        parts.append(flat.view(torch.uint8).view(len(field), _width(field)))
        if gap := following - start - _width(field):
            parts.append(parts[-1].new_zeros(len(field), gap))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
