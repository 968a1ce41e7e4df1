"""Kernels of low_rank.py. They round A and B in registers, so float32 adapters need no pass of their own."""

import triton
import triton.language as tl
from torch import Tensor

from moedist.gemm.low_rank import empty_low_rank_sums, empty_shrunk
from moedist.gemm.low_rank_device import Term, add_term, dense, term_argument
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import group_bounds, locate_rows
from moedist.quant.outputs import Operand, gain
from moedist.runtime import gpu
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

ROWS = tl.constexpr(64)  # the rows of a program, or of one step of the wgrad's sum
STRIPS = tl.constexpr(4)  # the strips of columns that one program of `expand_into` takes


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """e4m3 as bf16. The direct way takes a slow instruction for each value, which could not keep up with memory."""
    if x.dtype.is_fp8():
        x = x.to(tl.float32).to(tl.bfloat16)
    return x


@triton.jit
def _row_factors(scales: tl.tensor, factor: tl.tensor, row: tl.tensor, live: tl.tensor, first: tl.tensor) -> tl.tensor:
    """`first` times each row's entries of those of `scales` and `factor` that are given."""
    factors = tl.full(row.shape, first, tl.float32)
    if scales is not None:
        factors *= tl.load(scales + row, live, other=0)
    if factor is not None:
        factors *= tl.load(factor + row, live, other=0)
    return factors


@kernel()
def shrink_kernel(
    x: tl.tensor, scales: tl.tensor, a: tl.tensor, out: tl.tensor, tiles: tl.tensor, scale: tl.tensor,
    K: tl.constexpr, RANK: tl.constexpr, A_RANK: tl.constexpr, A_SUM: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr,
) -> None:  # fmt: skip
    """A_RANK and A_SUM are strides."""
    group, any_live, rows = locate_rows(tiles, 0, tl.program_id(0), tl.arange(0, ROWS)[:, None], ROWS)
    if any_live:
        row, live, rank = rows[0], rows[2], tl.program_id(1) * BR + tl.arange(0, BR)[None, :]
        own = a + group.to(tl.int64) * (RANK * K) + rank * A_RANK
        acc = tl.zeros((ROWS, BR), tl.float32)
        for start in range(0, K, BK):
            k = start + tl.arange(0, BK)
            left = _widened(tl.load(x + row * K + k[None, :], live & (k < K)[None, :], other=0.0))
            right = tl.load(own + k[:, None] * A_SUM, (k < K)[:, None] & (rank < RANK), other=0.0)
            acc = tl.dot(left, right.to(left.dtype), acc, input_precision="ieee")
        tl.store(out + row * RANK + rank, acc * _row_factors(scales, None, row, live, scale), live & (rank < RANK))


@kernel()
def expand_into_kernel(
    out: tl.tensor, term: Term, factor: tl.tensor, tiles: tl.tensor, N: tl.constexpr, BN: tl.constexpr
) -> None:
    """Neighbouring programs take the same rows."""
    SPANS: tl.constexpr = (N + STRIPS * BN - 1) // (STRIPS * BN)
    group, any_live, rows = locate_rows(tiles, 0, tl.program_id(0) // SPANS, tl.arange(0, ROWS)[:, None], ROWS)
    if any_live:
        row, live = rows[0], rows[2]
        factors = _row_factors(None, factor, row, live, 1.0)
        for strip in range(STRIPS):
            column = (tl.program_id(0) % SPANS * STRIPS + strip) * BN + tl.arange(0, BN)[None, :]
            earlier = tl.load(out + row * N + column, live & (column < N), other=0.0)
            acc = add_term(tl.zeros((ROWS, BN), tl.float32), term, factors, group, row, live, column, N)
            tl.store(out + row * N + column, earlier.to(tl.float32) + acc, live & (column < N))


@kernel()
def low_rank_wgrad_kernel(
    x: tl.tensor, scales: tl.tensor, shrunk: tl.tensor, factor: tl.tensor, out: tl.tensor, ends: tl.tensor,
    mean: tl.tensor, GAIN: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr, RANK_FIRST: tl.constexpr,
    BK: tl.constexpr, BR: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums all of one group's rows for a strip of columns, so the order of the sum is fixed."""
    group, column = tl.program_id(1), tl.program_id(0) * BK + tl.arange(0, BK)
    rank = tl.program_id(2) * BR + tl.arange(0, BR)[None, :]
    first, end = group_bounds(ends, group)
    acc = tl.zeros((BK, BR), tl.float32)
    for start in range(first, end, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        live = row < end
        wide = _widened(tl.load(x + row * K + column[None, :], live & (column < K)[None, :], other=0.0))
        thin = tl.load(shrunk + row * RANK + rank, live & (rank < RANK), other=0.0)
        thin *= _row_factors(scales, factor, row, live, GAIN)
        acc = tl.dot(wide.T, thin.to(wide.dtype), acc, input_precision="ieee")
    at = rank * K + column[:, None] if RANK_FIRST else column[:, None] * RANK + rank
    tl.store(out + group.to(tl.int64) * (K * RANK) + at, acc * mean, (column < K)[:, None] & (rank < RANK))


def _rank_block(rank: int) -> int:
    """Tensor cores need 16, and more than 32 would not leave the others room in shared memory."""
    return min(max(16, next_power_of_2(rank)), 32)


def _stages(x: Operand) -> int:
    return 3 if gpu.describe(x.device).shared_bytes >= 96 * 1024 else 2


def _runs(groups: Groups) -> int:
    return groups.tile_count * (TILE_ROWS // ROWS.value)


def shrink(x: Operand, a: Tensor, groups: Groups, scale: float) -> Tensor:
    out, (_, rank, k), (a, *strides) = empty_shrunk(x, a, groups), a.shape, dense(a)
    block, step = _rank_block(rank), 128 // max(1, x.values.itemsize // 2)
    shrink_kernel[_runs(groups), cdiv(rank, block)](
        x.values.contiguous(), x.scale, a, out, groups.tiles, scale * gain(x.values.dtype), k, rank, *strides,
        BK=step, BR=block, num_warps=4, num_stages=_stages(x),
    )  # fmt: skip
    return out


def expand_into(out: Tensor, shrunk: Tensor, b: Tensor, groups: Groups, factor: Tensor | None) -> None:
    n, strip = b.shape[1], 256 // out.itemsize
    expand_into_kernel[(_runs(groups) * cdiv(n, STRIPS.value * strip),)](
        out, term_argument(shrunk, b, out.dtype), factor, groups.tiles, n, BN=strip, num_warps=8, num_stages=1
    )


def low_rank_wgrad(
    x: Operand, shrunk: Tensor, groups: Groups, factor: Tensor | None, mean: float, rank_first: bool
) -> Tensor:
    out, k, rank = empty_low_rank_sums(x, shrunk, groups, factor, mean, rank_first), x.values.shape[1], shrunk.shape[1]
    block = _rank_block(rank)
    strip = 128 if len(groups) * k >= 2**16 and x.values.itemsize < 4 else 64  # few experts need more programs each
    stages = 1 if x.values.itemsize == 1 else _stages(x)  # Triton would prefetch e4m3 to registers, a byte in each
    low_rank_wgrad_kernel[cdiv(k, strip), len(groups), cdiv(rank, block)](
        x.values.contiguous(), x.scale, shrunk, factor, out, groups.ends, mean, gain(x.values.dtype), k, rank,
        rank_first, BK=strip, BR=block, num_warps=4, num_stages=stages,
    )  # fmt: skip
    return out
