"""Copy the rows of several batches into one, so that each group has its rows of all of them, batch after batch."""

import torch
from torch import Tensor

from moedist.quant.groups import Groups
from moedist.quant.qtensor import QTensor, fields_of
from moedist.runtime.kernels import with_kernel


def joined_ends(ends: Tensor) -> tuple[Tensor, Tensor]:
    """From each batch's group ends [B, G], the joined groups' ends [G], and how far each batch's groups move [B, G].

    In front of a group's rows come the earlier batches' groups up to its own, and the later batches' before its own.
    """
    through = ends.cumsum(0, dtype=torch.int32)
    total, shifts = through[-1], through - ends
    shifts[:, 1:].add_((total - through)[:, :-1])
    return total, shifts


def empty_rows(like: Tensor | QTensor, count: int, groups: Groups | None) -> Tensor | QTensor:
    """Room for `count` rows of this kind. Quantized ones get plain block scales."""
    if isinstance(like, Tensor):
        return like.new_empty(count, like.shape[1])
    codes, outer = like.codes.new_empty(count, like.codes.shape[1]), like.outer_scale
    scales = codes.new_empty(count, like.number_format.scale_columns(like.shape[1]))
    outer = None if outer is None else outer.new_empty(count)
    return QTensor(
        codes=codes, scales=scales, outer_scale=outer, format=like.format, outer=like.outer, layout="plain",
        groups=groups,
    )  # fmt: skip


@with_kernel()
def place_rows(rows: Tensor | QTensor, out: Tensor | QTensor, first: int) -> None:
    """Copy rows, which may be strided, to those of `empty_rows` from `first` on. Outer scales must be per row."""
    for field, joined in zip(fields_of(rows), fields_of(out), strict=True):
        joined[first : first + len(field)] = field


@with_kernel()
def place_pairs(
    rows: Tensor | QTensor, out: Tensor | QTensor, groups: Groups, shifts: Tensor, pairs: tuple[Tensor, Tensor],
    joined_pairs: tuple[Tensor, Tensor], first: int,
) -> None:  # fmt: skip
    """Copy row r of group g to row r + shifts[g], and with it the pair's source, plus `first`, and its weight."""
    live = int(groups.ends[-1])
    places = (torch.arange(groups.rows, device=shifts.device) + groups.spread(shifts))[:live]
    fields = [*fields_of(rows), pairs[0] + first, pairs[1]]
    for field, joined in zip(fields, [*fields_of(out), *joined_pairs], strict=True):
        joined[places] = field[:live]
