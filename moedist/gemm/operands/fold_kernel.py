"""Kernel of fold.py: one program for each group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.formats.floats_device import amax, as_float, as_int, larger
from moedist.quant.groups import Groups
from moedist.quant.groups_kernel import group_bounds
from moedist.runtime.kernels.launch import kernel


@triton.jit
def _factors(inputs: tl.tuple, stride: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    token_scales, source, row_scales, weights = inputs
    token = tl.load(source + row, live, other=0).to(tl.int64)
    factors = tl.load(token_scales + token * stride, live, other=0) * tl.load(row_scales + row, live, other=0)
    return factors * tl.load(weights + row, live, other=0)


@kernel()
def fold_factors_kernel(
    inputs: tl.tuple, stride: tl.tensor, ends: tl.tensor, relative: tl.tensor, peaks: tl.tensor, ROWS: tl.constexpr
) -> None:
    first, end = group_bounds(ends, tl.program_id(0))
    largest = tl.zeros((ROWS,), tl.float32)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)
        largest = larger(largest, tl.abs(_factors(inputs, stride, row, row < end)))
    peak = amax(largest, 0)
    peak = tl.where(peak < 2.0**127, as_float(as_int(peak) + 0x7FFFFF & 0x7F800000), peak)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)
        factors = _factors(inputs, stride, row, row < end)
        tl.store(relative + row, tl.where(peak > 0, tl.div_rn(factors, peak), 0.0), row < end)
    tl.store(peaks + tl.program_id(0), peak)


def fold_factors(
    token_scales: Tensor, source: Tensor, row_scales: Tensor, weights: Tensor, groups: Groups
) -> tuple[Tensor, Tensor]:
    relative, peaks = torch.empty_like(weights), weights.new_empty(len(groups))
    fold_factors_kernel[(len(groups),)](
        (token_scales, source, row_scales, weights), token_scales.stride(0), groups.ends, relative, peaks, 2048,
        num_warps=16,
    )  # fmt: skip
    return relative, peaks
