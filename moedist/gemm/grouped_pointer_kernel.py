"""Kernels of grouped.py for GPUs without TMA, where Triton would read a tensor descriptor one element at a time.

A program takes one tile, so its addresses and masks are worked out once, in front of a loop that only loads and
multiplies. A persistent program would have to renew them inside the loop. Here the hardware hands out the tiles, and
where two programs fit on a multiprocessor, one multiplies while the other stores.

Triton loads 16 bytes at a time, and pipelines the loads, only if it can prove that they are aligned and that a mask is
the same for all 16. So strides are constants, a mask across the sum ends at a multiple of 16 bytes, and the part of a
step that a sum may have left over comes after the loop.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moedist.gemm.grouped import joint_gain
from moedist.gemm.grouped_device import PROMOTE_STEPS, banded, promote, promoted_total, scale_of_group, scaled
from moedist.gemm.low_rank_device import Term
from moedist.gemm.tiles import choose_pointer_tile
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import TILE, group_bounds, locate_tile
from moedist.quant.outputs import Operand
from moedist.runtime.gpu import Gpu
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.kernels.shapes_device import halves
from moedist.runtime.sizes import cdiv

STRIP = tl.constexpr(64)  # columns of an earlier sum that are added at a time


@triton.jit
def _inside(first: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The mask of BLOCK places from `first` on, along an axis of SIZE. It costs nothing if BLOCK divides SIZE."""
    return first + tl.arange(0, BLOCK) < SIZE if SIZE % BLOCK else tl.full((BLOCK,), 1, tl.int1)


class Lines(NamedTuple):
    """The rows of a, or the columns of b, that a tile needs: where each one's sum starts, and whether it exists."""

    addresses: Any
    mask: Any


@triton.jit
def _lines(x: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> Lines:
    """BLOCK of SIZE lines. Adjacent ones are read on into their padding, which reaches no result that is stored."""
    UNIT: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth if STRIDE == 1 else 1
    mask = _inside(first, BLOCK, (SIZE + UNIT - 1) // UNIT * UNIT)
    return Lines(x + first.to(tl.int64) * STRIDE + tl.arange(0, BLOCK) * STRIDE, mask)


@triton.jit
def _step(
    acc: tl.tensor, a: Lines, b: Lines, a_offset: tl.tensor, b_offset: tl.tensor, length: tl.tensor,
    A_SUM: tl.constexpr, B_SUM: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the products of BK values from the offsets on, or of `length` if that is less. The SUMs are strides."""
    k = tl.arange(0, BK)
    left, left_mask = a.addresses[:, None] + k[None, :] * A_SUM, a.mask[:, None]
    right, right_mask = b.addresses[None, :] + k[:, None] * B_SUM, b.mask[None, :]
    if length is not None:
        left_mask, right_mask = left_mask & (k < length)[None, :], right_mask & (k < length)[:, None]
    left, right = tl.load(left + a_offset, left_mask, other=0.0), tl.load(right + b_offset, right_mask, other=0.0)
    # This condition is always true, and LLVM removes it. It keeps Triton 3.8 from prefetching e4m3 operands into
    # registers, a byte in each, which spills. It also hides the dot from Triton's pipeliner, so the loops ask for their
    # stages by name.
    if not left.dtype.is_fp8() or tl.num_programs(2) > 0:
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return acc


@kernel("steps")
def m_grouped_gemm_pointer_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor,
    a_scale: tl.tensor, b_scale: tl.tensor, factor: tl.tensor, bias: tl.tensor, term: Term, tiles: tl.tensor,
    steps: tl.tensor, GAIN: tl.constexpr, B_SCALE_PER_ROW: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    A_ROW: tl.constexpr, B_GROUP: tl.constexpr, B_ROW: tl.constexpr, B_SUM: tl.constexpr, OUT_ROW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A_ROW to OUT_ROW are strides. `steps` is K // BK: as a constant, LLVM would unroll up to 16 steps in full."""
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    m, n = banded(tl.program_id(0), tl.num_programs(0) // TILES_N, TILES_N)
    group, start, end = locate_tile(tiles, m, 0)
    if start < end:
        row = tl.arange(0, BM)
        # The last row stands in for those that the tile lacks, which saves the loop a mask.
        left = Lines(a + start.to(tl.int64) * A_ROW + tl.minimum(row, end - start - 1) * A_ROW, _inside(0, BM, BM))
        right = _lines(b + group.to(tl.int64) * B_GROUP, n * BN, BN, N, B_ROW)
        acc = tl.zeros((BM, BN), tl.float32)
        for step in tl.range(steps, num_stages=STAGES):
            k = tl.cast(step, tl.int64) * BK
            acc = _step(acc, left, right, k, k * B_SUM, None, 1, B_SUM, BK)
        if K % BK:
            acc = _step(acc, left, right, K - K % BK, (K - K % BK) * B_SUM, K % BK, 1, B_SUM, BK)

        acc = scaled(acc, a_scale, b_scale, factor, bias, term, group, start, end, n * BN, GAIN, B_SCALE_PER_ROW, N)
        out += start.to(tl.int64) * OUT_ROW + n * BN
        mask = (row < end - start)[:, None] & _inside(n * BN, BN, N)[None, :]
        tl.store(out + (row[:, None] * OUT_ROW + tl.arange(0, BN)[None, :]), acc, mask)


@triton.jit
def _sum_rows(
    acc: tl.tensor, a: Lines, b: Lines, first: tl.tensor, end: tl.tensor,
    TILED: tl.constexpr, A_OUTER: tl.constexpr, B_OUTER: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the whole steps from `first` to `end` of a group's sum."""
    for step in tl.range(first, end, num_stages=STAGES):
        if TILED:
            tile, k = tl.cast(step // (TILE // BK), tl.int64), step % (TILE // BK) * BK
            acc = _step(acc, a, b, tile * A_OUTER + k, tile * B_OUTER + k, None, 1, 1, BK)
        else:
            row = tl.cast(step, tl.int64) * BK
            acc = _step(acc, a, b, row * A_OUTER, row * B_OUTER, None, A_OUTER, B_OUTER, BK)
    return acc


@triton.jit
def _add_and_store(
    out: tl.tensor, earlier: tl.tensor, x: tl.tensor, row_mask: tl.tensor, column: tl.tensor,
    K: tl.constexpr, OUT_ROW: tl.constexpr,
) -> None:  # fmt: skip
    """Store x from `column` on, plus its part of `earlier`, if any, in strips that fit in the registers."""
    if earlier is not None and x.shape[1] > STRIP:
        first, second = halves(x)
        _add_and_store(out, earlier, first, row_mask, column, K, OUT_ROW)
        _add_and_store(out, earlier, second, row_mask, column + first.shape[1], K, OUT_ROW)
    else:
        rows, columns = tl.arange(0, x.shape[0])[:, None], column + tl.arange(0, x.shape[1])[None, :]
        mask = row_mask & (columns < K)
        if earlier is not None:
            x += tl.load(earlier + (rows * K + columns), mask, other=0)
        tl.store(out + (rows * OUT_ROW + columns), x, mask)


@kernel()
def k_grouped_gemm_pointer_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor,
    a_scale: tl.tensor, b_scale: tl.tensor, ends: tl.tensor, factor: tl.tensor, earlier: tl.tensor,
    TILED: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    A_OUTER: tl.constexpr, A_INNER: tl.constexpr, B_OUTER: tl.constexpr, B_INNER: tl.constexpr, OUT_ROW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`ends` counts tiles if the operands are TILED, and rows otherwise. OUTER and INNER are their first strides."""
    TILES_M: tl.constexpr = (N + BM - 1) // BM
    TILES_N: tl.constexpr = (K + BN - 1) // BN
    group = tl.program_id(0) // (TILES_M * TILES_N)
    m, n = banded(tl.program_id(0) % (TILES_M * TILES_N), TILES_M, TILES_N)
    start, end = group_bounds(ends, group)
    size = end - start
    left = _lines(a + start.to(tl.int64) * A_OUTER, m * BM, BM, N, A_INNER)
    right = _lines(b + start.to(tl.int64) * B_OUTER, n * BN, BN, K, B_INNER)
    steps = size * (TILE // BK) if TILED else size // BK
    acc = tl.zeros((BM, BN), tl.float32)
    if a.dtype.element_ty.is_fp8():
        bulk = tl.zeros((BM, BN // 2), tl.int32)
        for first in range(0, steps, PROMOTE_STEPS):
            if first > 0:
                acc, bulk = promote(promoted_total(acc, bulk))
            last = tl.minimum(first + PROMOTE_STEPS, steps)
            acc = _sum_rows(acc, left, right, first, last, TILED, A_OUTER, B_OUTER, BK, STAGES)
        acc = promoted_total(acc, bulk)
    else:
        acc = _sum_rows(acc, left, right, 0, steps, TILED, A_OUTER, B_OUTER, BK, STAGES)
    if not TILED and size % BK != 0:
        done = steps.to(tl.int64) * BK
        acc = _step(acc, left, right, done * A_OUTER, done * B_OUTER, size % BK, A_OUTER, B_OUTER, BK)

    total = acc * scale_of_group(a_scale, b_scale, factor, group, size)
    row = group.to(tl.int64) * N + m * BM
    if earlier is not None:
        earlier += row * K
    _add_and_store(out + row * OUT_ROW, earlier, total, _inside(m * BM, BM, N)[:, None], n * BN, K, OUT_ROW)


def _whole(n: int, k: int) -> bool:
    return n % TILE_ROWS == 0 and k % TILE_ROWS == 0


def launch_m_grouped(
    a: Operand, b: Operand, out: Tensor, groups: Groups, factor: Tensor | None, bias: Tensor | None,
    term: Term | None, target: Gpu,
) -> None:  # fmt: skip
    """Write `m_grouped_gemm` to `out`. The operands' contiguous rows must start at multiples of 16 bytes."""
    _, n, k = b.values.shape
    tile = choose_pointer_tile(target, n, a.values.dtype, lean=_whole(n, k) and bias is None and term is None)
    m_grouped_gemm_pointer_kernel[(groups.tile_count * cdiv(n, tile.n),)](
        a.values, b.values, out, a.scale, b.scale, factor, bias, term, groups.tiles, k // tile.k, joint_gain(a, b),
        b.scale is not None and b.scale.ndim == 2, n, k, a.values.stride(0), *b.values.stride(), out.stride(0),
        STAGES=tile.stages, **tile.options,
    )  # fmt: skip


def launch_k_grouped(
    a: Operand, b: Operand, out: Tensor, groups: Groups, factor: float, earlier: Tensor | None, target: Gpu
) -> None:
    """Write `k_grouped_gemm` to `out`, which may be `earlier`. The operands are aligned as for `launch_m_grouped`."""
    (count, n, k), tiled = out.shape, a.values.ndim == 3
    tile = choose_pointer_tile(target, k, a.values.dtype, lean=_whole(n, k), wgrad=True)
    k_grouped_gemm_pointer_kernel[(count * cdiv(n, tile.m) * cdiv(k, tile.n),)](
        a.values, b.values, out, a.scale, b.scale, groups.tile_ends if tiled else groups.ends,
        factor * joint_gain(a, b), earlier, tiled, n, k, *a.values.stride()[:2], *b.values.stride()[:2], out.stride(1),
        STAGES=tile.stages, **tile.options,
    )  # fmt: skip
