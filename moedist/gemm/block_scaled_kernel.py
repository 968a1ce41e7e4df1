"""Kernels of block_scaled.py, on `tl.dot_scaled`. A tile is 128 × 128, since sm_100 has no FP4 for fewer rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.gemm.grouped_device import banded
from moedist.quant.columns import group_scales, scale_unit
from moedist.quant.formats.layout_device import load_scale_tile, padded_columns, padded_height
from moedist.quant.groups import COLUMN_UNIT, TILE_ROWS
from moedist.quant.groups_kernel import TILE, group_bounds, locate_tile
from moedist.quant.outputs_device import constant
from moedist.quant.qtensor import QTensor
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

UNIT = tl.constexpr(COLUMN_UNIT)


class Codes(NamedTuple):
    """A `QTensor` as a kernel argument. `outer` is None for MXFP4, and `layout` is a constant."""

    codes: Any
    scales: Any
    outer: Any
    layout: Any


class Rows(NamedTuple):
    """A tile's rows of one operand: where their codes and scales start, how many there are, and their strides."""

    codes: Any
    scales: Any
    count: Any
    codes_stride: Any
    scales_stride: Any


@triton.jit
def _load(
    rows: Rows, k: tl.tensor, length: tl.tensor, LAYOUT: tl.constexpr, BLOCK: tl.constexpr, BK: tl.constexpr
) -> tl.tuple:
    """The codes [TILE, BK/2] and scales [TILE, BK/BLOCK] from value k on. Codes from `length` on are zero."""
    row, byte = tl.arange(0, TILE)[:, None], k // 2 + tl.arange(0, BK // 2)[None, :]
    codes = tl.load(rows.codes + row * rows.codes_stride + byte, (row < rows.count) & (byte < length // 2), other=0)
    scales = load_scale_tile(
        rows.scales, rows.count, rows.scales_stride, k // BLOCK, length // BLOCK, LAYOUT, TILE, BK // BLOCK
    )
    return codes, scales.to(tl.float8e4nv, bitcast=True) if BLOCK == 16 else scales


@triton.jit
def _product(
    a: Rows, b: Rows, length: tl.tensor, A_LAYOUT: tl.constexpr, B_LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, length, BK):
        left, left_scales = _load(a, k, length, A_LAYOUT, BLOCK, BK)
        right, right_scales = _load(b, k, length, B_LAYOUT, BLOCK, BK)
        acc = tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1", acc)
    return acc


@triton.jit
def _rows(
    q: Codes, row: tl.tensor, padded_row: tl.tensor, count: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> Rows:
    STRIDE: tl.constexpr = padded_columns(K // BLOCK, q.layout)
    scales = q.scales + (row if q.layout == "plain" else padded_row).to(tl.int64) * STRIDE
    return Rows(q.codes + row.to(tl.int64) * (K // 2), scales, count, K // 2, STRIDE)


@kernel()
def m_grouped_gemm_fp4_kernel(
    a: Codes, b: Codes, out: tl.tensor, factor: tl.tensor, bias: tl.tensor, tiles: tl.tensor,
    B_SCALE_PER_ROW: tl.constexpr, TILES_N: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    m, n = banded(tl.program_id(0), tl.num_programs(0) // TILES_N, TILES_N)
    group, start, end = locate_tile(tiles, m, 0)
    if start < end:
        left = _rows(a, start, m * TILE, end - start, K, BLOCK)
        right = _rows(b, group * N + n * TILE, group * padded_height(N, b.layout) + n * TILE, N - n * TILE, K, BLOCK)
        acc = _product(left, right, K, a.layout, b.layout, BLOCK, BK)
        row, column = (start + tl.arange(0, TILE)).to(tl.int64)[:, None], n * TILE + tl.arange(0, TILE)[None, :]
        if a.outer is not None:
            acc *= tl.load(a.outer + row, row < end, other=0)
            acc *= tl.load(b.outer + group * N + column, column < N) if B_SCALE_PER_ROW else tl.load(b.outer + group)
        if bias is not None:
            acc += tl.load(bias + group * N + column, column < N, other=0)
        if factor is not None:
            acc *= tl.load(factor + row, row < end, other=0)
        tl.store(out + row * N + column, acc, (row < end) & (column < N))


@triton.jit
def _columns(
    q: Codes, scale_ends: tl.tensor, group: tl.tensor, start: tl.tensor, row: tl.tensor, units: tl.tensor,
    R: tl.constexpr, BLOCK: tl.constexpr,
) -> Rows:  # fmt: skip
    """Locate a group's columns in the rows from `row` on, in a matrix of R rows that is `units` × UNIT values wide."""
    row, units = row.to(tl.int64), units.to(tl.int64)
    if q.layout == "plain":
        stride = units * (UNIT // BLOCK)
        scales = q.scales + start // BLOCK
    else:
        first, end = group_bounds(scale_ends, group)
        stride = (end - first) // BLOCK
        scales = q.scales + (first // BLOCK).to(tl.int64) * padded_height(R, q.layout)
    codes = q.codes + (row * units + start // UNIT) * (UNIT // 2)
    return Rows(codes, scales + row * stride, R - row, units * (UNIT // 2), stride)


@kernel("units")
def k_grouped_gemm_fp4_kernel(
    a: Codes, b: Codes, a_scale_ends: tl.tensor, b_scale_ends: tl.tensor, ends: tl.tensor, out: tl.tensor,
    units: tl.tensor, factor: tl.tensor, earlier: tl.tensor, TILES_M: tl.constexpr, TILES_N: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) // (TILES_M * TILES_N)
    m, n = banded(tl.program_id(0) % (TILES_M * TILES_N), TILES_M, TILES_N)
    start, end = group_bounds(ends, group)
    left = _columns(a, a_scale_ends, group, start, m * TILE, units, N, BLOCK)
    right = _columns(b, b_scale_ends, group, start, n * TILE, units, K, BLOCK)
    length = tl.minimum(end - start, right.scales_stride * BLOCK).to(tl.int32)  # in bounds even if b has other groups
    acc = _product(left, right, length // UNIT * UNIT, a.layout, b.layout, BLOCK, BK)  # tells Triton the alignment
    if a.outer is not None:  # an empty group's scales may be anything
        acc *= tl.where(start < end, tl.load(a.outer + group), 0.0)
        factor *= tl.where(start < end, tl.load(b.outer + group), 0.0)
    row, column = m * TILE + tl.arange(0, TILE)[:, None], n * TILE + tl.arange(0, TILE)[None, :]
    at, live = (group.to(tl.int64) * N + row) * K + column, (row < N) & (column < K)
    acc *= factor
    if earlier is not None:
        acc += tl.load(earlier + at, live)
    tl.store(out + at, acc, live)


def _codes(q: QTensor, outer: Tensor | None) -> Codes:
    outer = outer.contiguous() if q.number_format.has_outer_scale and outer is not None else None
    return Codes(q.codes, q.scales, outer, constant(q.layout))


def _options(a: QTensor, b: QTensor) -> dict[str, int]:
    """Launch options, with a step along the sum that holds whole atoms of both operands' scales."""
    step = max(128, *(scale_unit(q.number_format, q.layout) for q in (a, b)))
    return {"BLOCK": a.number_format.block, "BK": step, "num_warps": 8, "num_stages": 3 if step == 128 else 2}


def m_grouped_gemm_fp4(
    a: QTensor, b: QTensor, dtype: torch.dtype, factor: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    assert a.groups is not None
    count, n, k = b.shape
    out = a.codes.new_empty(a.groups.rows, n, dtype=dtype)
    per_row = b.outer == "row"
    b_outer = b.outer_scale if per_row or b.outer_scale is None else b.outer_scale.expand(count)
    tiles_n = cdiv(n, TILE_ROWS)
    m_grouped_gemm_fp4_kernel[(a.groups.tile_count * tiles_n,)](
        _codes(a, a.row_scales()), _codes(b, b_outer), out, factor, bias, a.groups.tiles, per_row, tiles_n, n, k,
        **_options(a, b),
    )  # fmt: skip
    return out


def k_grouped_gemm_fp4(
    a: QTensor, b: QTensor, dtype: torch.dtype, factor: float = 1.0, earlier: Tensor | None = None
) -> Tensor:
    assert a.column_groups is not None and b.column_groups is not None
    ends, (n, width), k = a.column_groups.ends, a.shape, b.shape[0]
    out = a.codes.new_empty(len(ends), n, k, dtype=dtype) if earlier is None or earlier.dtype != dtype else earlier
    tiles = cdiv(n, TILE_ROWS), cdiv(k, TILE_ROWS)
    k_grouped_gemm_fp4_kernel[(len(ends) * tiles[0] * tiles[1],)](
        _codes(a, group_scales(a)), _codes(b, group_scales(b)), a.column_groups.scale_ends, b.column_groups.scale_ends,
        ends, out, width // COLUMN_UNIT, float(factor), earlier, *tiles, n, k, **_options(a, b),
    )  # fmt: skip
    return out
