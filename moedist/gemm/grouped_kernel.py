"""Kernels of grouped.py: persistent, with all operands and results moved by TMA.

On a GPU without TMA the launchers take those of grouped_pointer_kernel.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from moedist.gemm import grouped_pointer_kernel
from moedist.gemm.aligned import aligned, aligned_empty
from moedist.gemm.grouped import joint_gain
from moedist.gemm.grouped_device import PROMOTE_STEPS, banded, promote, promoted_total, scale_of_group, scaled
from moedist.gemm.low_rank_device import Term, term_argument
from moedist.gemm.shares import share_out
from moedist.gemm.shares_device import own_tiles
from moedist.gemm.tiles import choose_tile
from moedist.quant.groups import Groups
from moedist.quant.groups_kernel import TILE, group_bounds, locate_tile
from moedist.quant.outputs import Operand
from moedist.runtime import gpu
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.kernels.shapes_device import halves
from moedist.runtime.sizes import next_power_of_2

STRIP = 64  # columns of an earlier sum that are added at a time


@triton.jit
def _store(out: tl.tensor_descriptor, at: tl.tuple, column: tl.tensor, x: tl.tensor) -> None:
    """Store x at the coordinates `at` and `column`, in two halves, which leaves shared memory for one more stage."""
    first, second = halves(x.to(out.dtype))
    out.store(at + (column,), first.reshape(out.block_shape))
    out.store(at + (column + first.shape[1],), second.reshape(out.block_shape))


@kernel()
def m_grouped_gemm_kernel(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, out: tl.tensor_descriptor,
    a_scale: tl.tensor, b_scale: tl.tensor, factor: tl.tensor, bias: tl.tensor, term: Term,
    tiles: tl.tensor, tile_ends: tl.tensor, GAIN: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    B_SCALE_PER_ROW: tl.constexpr, G: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    TILES_N: tl.constexpr = (N + BN - 1) // BN
    tiles_m = tl.load(tile_ends + G - 1)
    first, stop = own_tiles(tiles_m * TILES_N, SHARES)
    # With a term's product in a flattened loop, ptxas makes each wgmma wait for the last, and Triton fails for sm_100.
    for work in tl.range(first, stop, SHARES, flatten=term is None):
        m, n = banded(work, tiles_m, TILES_N)
        group, start, end = locate_tile(tiles, m, 0)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range((K + BK - 1) // BK):
            left = a.load([start, k * BK])  # may run into the next group's rows, whose results are not stored
            if B_TRANSPOSED:
                right = b.load([group, k * BK, n * BN]).reshape(BK, BN)
            else:
                right = b.load([group, n * BN, k * BK]).reshape(BN, BK).T
            acc = tl.dot(left, right, acc, input_precision="ieee")
        acc = scaled(acc, a_scale, b_scale, factor, bias, term, group, start, end, n * BN, GAIN, B_SCALE_PER_ROW, N)
        # With these coordinates TMA drops the rows from `end` on.
        _store(out, to_ragged_indices(start, end - start, 0), n * BN, acc)


@triton.jit
def _add_and_store(
    out: tl.tensor_descriptor, earlier: tl.tensor, at: tl.tuple, column: tl.tensor, x: tl.tensor,
    N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Store x plus its part of `earlier` [G, N, K], in strips as wide as `out`'s block, which fit in the registers."""
    if x.shape[1] > out.block_shape[2]:
        first, second = halves(x)
        _add_and_store(out, earlier, at, column, first, N, K)
        _add_and_store(out, earlier, at, column + first.shape[1], second, N, K)
    else:
        rows, columns = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
        corner = earlier + (at[0].to(tl.int64) * N + at[1]) * K + column
        x += tl.load(corner + (rows * K + columns), (rows < N - at[1]) & (columns < K - column), other=0)
        out.store(at + (column,), x.to(out.dtype).reshape(out.block_shape))


@triton.jit
def _steps(size: tl.tensor, TILED: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Count the steps along a group's sum. An empty group takes one, which loads zeros."""
    return tl.maximum(size * (TILE // BK) if TILED else tl.cdiv(size, BK), 1)


@triton.jit
def _count_below(limit: tl.tensor, first: tl.tensor, stop: tl.tensor, SHARES: tl.constexpr) -> tl.tensor:
    """How many of a program's tiles come before `limit`."""
    return tl.cdiv(tl.maximum(tl.minimum(limit, stop) - first, 0), SHARES)


@kernel()
def k_grouped_gemm_kernel(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, out: tl.tensor_descriptor,
    a_scale: tl.tensor, b_scale: tl.tensor, ends: tl.tensor, factor: tl.tensor, earlier: tl.tensor,
    TILED: tl.constexpr, GROUPS: tl.constexpr, G: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """`ends` counts tiles if the operands are TILED, and rows otherwise.

    All of a program's steps are one loop, so that loads run on through each result's store. Triton flattens loops by
    itself only if the inner one has a fixed length.
    """
    TILES_M: tl.constexpr = (N + BM - 1) // BM
    TILES_N: tl.constexpr = (K + BN - 1) // BN
    TILES: tl.constexpr = TILES_M * TILES_N
    PROMOTE: tl.constexpr = a.dtype.is_fp8()
    every = tl.minimum(tl.arange(0, GROUPS), G - 1)
    starts, stops = group_bounds(ends, every)
    first, stop = own_tiles(G * TILES, SHARES)
    mine = _count_below((every + 1) * TILES, first, stop, SHARES) - _count_below(every * TILES, first, stop, SHARES)
    steps = tl.sum(tl.where(tl.arange(0, GROUPS) < G, mine * _steps(stops - starts, TILED, BK), 0))

    work = first - SHARES
    step, group, m, n, start, size = 0, 0, 0, 0, 0, 0
    acc = tl.zeros((BM, BN), tl.float32)
    bulk = tl.zeros((BM, BN // 2), tl.int32)
    for _ in range(steps):
        if step == 0:
            work += SHARES
            group = work // TILES
            m, n = banded(work % TILES, TILES_M, TILES_N)
            start, size = group_bounds(ends, group)
            size -= start
        if TILED:
            tile, k = tl.where(size > 0, start + step // (TILE // BK), a.shape[0]), step % (TILE // BK) * BK
            left = a.load([tile, m * BM, k]).reshape(BM, BK)
            right = b.load([tile, n * BN, k]).reshape(BN, BK).T
        else:
            left = load_ragged(a, start, size, [step * BK, m * BM]).T
            right = load_ragged(b, start, size, [step * BK, n * BN])
        acc = tl.dot(left, right, acc, input_precision="ieee")
        last = step == _steps(size, TILED, BK) - 1
        if last | (step % PROMOTE_STEPS == PROMOTE_STEPS - 1) if PROMOTE else last:
            total = promoted_total(acc, bulk) if PROMOTE else acc
            if last:
                scale = scale_of_group(a_scale, b_scale, factor, group, size)
                if earlier is None:
                    _store(out, (group, m * BM), n * BN, total * scale)
                else:
                    _add_and_store(out, earlier, (group, m * BM), n * BN, total * scale, N, K)
                acc, bulk = tl.zeros_like(acc), tl.zeros_like(bulk)
            elif PROMOTE:
                acc, bulk = promote(total)
        step = tl.where(last, 0, step + 1)


def m_grouped_gemm(
    a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, factor: Tensor | None = None,
    bias: Tensor | None = None, term: tuple[Tensor, Tensor] | None = None,
) -> Tensor:  # fmt: skip
    count, n, k = b.values.shape
    out = aligned_empty(a.values, (groups.rows, n), dtype)
    if out.numel() == 0:
        return out.contiguous()
    target = gpu.describe(a.device)
    transposed, added = b.values.stride(2) != 1, None if term is None else term_argument(*term, dtype)
    if not target.has_tma:
        right = aligned(b.values.mT).mT if transposed else aligned(b.values)
        operands = Operand(aligned(a.values), a.scale), Operand(right, b.scale)
        grouped_pointer_kernel.launch_m_grouped(*operands, out, groups, factor, bias, added, target)
        return out.contiguous()
    tile = choose_tile(target, n, a.values.dtype, dtype)
    right, block = (b.values.mT, [1, tile.k, tile.n]) if transposed else (b.values, [1, tile.n, tile.k])
    programs, shares = share_out(target, groups.rows * n * k * a.values.itemsize)
    m_grouped_gemm_kernel[(programs,)](
        TensorDescriptor.from_tensor(aligned(a.values), [tile.m, tile.k]),
        TensorDescriptor.from_tensor(aligned(right), block),
        create_ragged_descriptor(out, [tile.m, tile.n // 2]),
        a.scale, b.scale, factor, bias, added, groups.tiles, groups.tile_ends, joint_gain(a, b), transposed,
        b.scale is not None and b.scale.ndim == 2, count, n, k, SHARES=shares, **tile.options,
    )  # fmt: skip
    return out.contiguous()


def k_grouped_gemm(
    a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, factor: float = 1.0, earlier: Tensor | None = None
) -> Tensor:
    n, k = a.values.shape[1], b.values.shape[1]
    if groups.rows == 0:
        return a.values.new_zeros(len(groups), n, k, dtype=dtype) if earlier is None else earlier.to(dtype)
    if earlier is not None and earlier.dtype == dtype:
        out = aligned(earlier)
    else:
        out = aligned_empty(a.values, (len(groups), n, k), dtype)
    target = gpu.describe(a.device)
    if not target.has_tma:
        operands = Operand(aligned(a.values), a.scale), Operand(aligned(b.values), b.scale)
        grouped_pointer_kernel.launch_k_grouped(*operands, out, groups, factor, earlier, target)
        return out.contiguous()
    tile = choose_tile(target, k, a.values.dtype, dtype if earlier is None else earlier.dtype)
    tiled = a.values.ndim == 3

    def describe(x: Tensor, width: int) -> TensorDescriptor:
        if tiled:
            return TensorDescriptor.from_tensor(x, [1, width, tile.k])
        return create_ragged_descriptor(aligned(x), [tile.k, width])

    programs, shares = share_out(target, groups.rows * n * k * a.values.itemsize)
    k_grouped_gemm_kernel[(programs,)](
        describe(a.values, tile.m), describe(b.values, tile.n),
        TensorDescriptor.from_tensor(out, [1, tile.m, tile.n // 2 if earlier is None else STRIP]),
        a.scale, b.scale, groups.tile_ends if tiled else groups.ends, factor * joint_gain(a, b), earlier, tiled,
        next_power_of_2(len(groups)), len(groups), n, k, SHARES=shares, **tile.options,
    )  # fmt: skip
    return out.contiguous()
