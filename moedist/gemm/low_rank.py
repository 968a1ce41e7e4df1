"""The grouped GEMMs of a low-rank term x·Aᵀ·Bᵀ. One side of each is only a rank wide, so memory bounds their speed.

As in Punica, `shrink` goes down to the rank and `expand_into` comes back. Operands are rounded to the dtype of the wide
rows, or to bf16 if those are e4m3, and sums are float32. Rows of the tail are neither read nor written.
"""

from typing import Any

import torch
from torch import Tensor

from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand, gain
from moedist.runtime.kernels import with_kernel


def _rounded(x: Tensor, wide: torch.dtype) -> Tensor:
    return x.to(torch.bfloat16 if wide.itemsize == 1 else wide).float()


def _row_factors(x: Operand, factor: Tensor | None) -> Tensor:
    factors = torch.full((len(x.values),), gain(x.values.dtype), device=x.device)
    for more in (x.scale, factor):
        factors = factors if more is None else factors * more
    return factors[:, None]


def empty_shrunk(x: Operand, a: Tensor, groups: Groups, *_: Any) -> Tensor:
    return a.new_empty(groups.rows, a.shape[1], dtype=torch.float32)


@with_kernel(empty_shrunk)
def shrink(x: Operand, a: Tensor, groups: Groups, scale: float) -> Tensor:
    """out[r] = scale · x[r] · a[g]ᵀ for r in group g, as float32 [M, rank]. a is [G, rank, K], in any strides."""
    out, factors = empty_shrunk(x, a, groups).zero_(), _row_factors(x, None) * scale
    for g, rows in enumerate(groups.slices()):
        out[rows] = x.values[rows].float() @ _rounded(a[g], x.values.dtype).T * factors[rows]
    return out


@with_kernel(lambda *_: None)
def expand_into(out: Tensor, shrunk: Tensor, b: Tensor, groups: Groups, factor: Tensor | None) -> None:
    """out[r] += factor[r] · shrunk[r] · b[g]ᵀ for r in group g. out is contiguous [M, N], and b any [G, N, rank]."""
    add_term(out, shrunk, b, groups, factor, out.dtype)


def add_term(out: Tensor, shrunk: Tensor, b: Tensor, groups: Groups, factor: Tensor | None, dtype: torch.dtype) -> None:
    """The reference of `expand_into`, with operands that are rounded to `dtype`."""
    thin = _rounded(shrunk if factor is None else shrunk * factor[:, None], dtype)
    for g, rows in enumerate(groups.slices()):
        out[rows] = out[rows] + thin[rows] @ _rounded(b[g], dtype).T


def empty_low_rank_sums(
    x: Operand, shrunk: Tensor, groups: Groups, factor: Tensor | None, mean: float, rank_first: bool
) -> Tensor:
    sizes = x.values.shape[1], shrunk.shape[1]
    return shrunk.new_empty(len(groups), *(sizes[::-1] if rank_first else sizes))


@with_kernel(empty_low_rank_sums)
def low_rank_wgrad(
    x: Operand, shrunk: Tensor, groups: Groups, factor: Tensor | None, mean: float, rank_first: bool
) -> Tensor:
    """out[g] = mean · Σ factor[r] · x[r]ᵀ · shrunk[r] over the rows of group g, as float32 [G, K, rank].

    With `rank_first` it is transposed. The rows' scales lie along the sum, so they are folded into `shrunk`.
    """
    thin = _rounded(shrunk * _row_factors(x, factor), x.values.dtype)
    out = mean * torch.stack([x.values[rows].float().T @ thin[rows] for rows in groups.slices()])
    return out.mT.contiguous() if rank_first else out
