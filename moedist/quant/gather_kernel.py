"""Kernels of gather.py."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.encoded_device import (
    Sink,
    blocked_offset,
    operand_values,
    sink,
    store_codes,
    store_outer,
    store_scales,
)
from moedist.quant.gather import gathered_shape, transposed_shape
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import TILE, locate_rows
from moedist.quant.layout import tile_count
from moedist.quant.nvfp4_device import BLOCK, decode_e4m3, unpack_codes
from moedist.quant.qtensor import QTensor


class Stored(NamedTuple):
    """A `QTensor` as a kernel argument. Blocked scales have no stride."""

    words: Any
    words_stride: Any
    scales: Any
    scales_stride: Any


def _stored(q: QTensor) -> Stored:
    words = q.codes.view(torch.int32)
    return Stored(words, words.stride(-2), q.scales, q.scales.stride(-2) if q.layout == "plain" else None)


@triton.jit
def _origin(source: tl.tensor, rows: tl.tuple) -> tl.tensor:
    row = rows[0]
    if source is not None:
        row = tl.load(source + row, rows[2], other=0).to(tl.int64)
    return row


@triton.jit
def _load(
    q: Stored, origin: tl.tensor, rows: tl.tuple, start: tl.tensor, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Codes [R, COLUMNS] and scale bytes [R, COLUMNS/16], zero outside the real rows and columns."""
    _, padded_row, live = rows
    word = start // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    block = start // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
    words = tl.load(q.words + origin * q.words_stride + word, live & (word < K // 8), other=0)
    at = blocked_offset(padded_row, block, K) if q.scales_stride is None else origin * q.scales_stride + block
    return unpack_codes(words), tl.load(q.scales + at, live & (block < K // BLOCK), other=0)


@triton.jit(do_not_specialize=["matrix_rows"])
def gather_kernel(
    q: Stored, outer_scale: tl.tensor, outer_stride: tl.tensor, source: tl.tensor, tiles: tl.tensor,
    matrix_rows: tl.tensor, out: Sink, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    _, any_live, rows = locate_rows(tiles, matrix_rows, tl.program_id(0) // STEPS, ROWS)
    start = tl.program_id(0) % STEPS * COLUMNS
    if any_live or out.blocked_scales is not None:
        origin = _origin(source, rows)
        codes, scales = _load(q, origin, rows, start, K, COLUMNS)
        store_codes(out, rows, start, codes, decode_e4m3(scales), K, K)
        store_scales(out, rows, start, scales, K, K)
        if start == 0:
            store_outer(out, rows, tl.load(outer_scale + origin * outer_stride, rows[2]))


@triton.jit(do_not_specialize=["matrix_rows"])
def gather_transposed_kernel(
    q: Stored, source: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, factors: tl.tensor, peaks: tl.tensor,
    out: tl.tensor, K: tl.constexpr, RUN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    tile, start = tl.program_id(0) // STEPS, tl.program_id(0) % STEPS * COLUMNS
    group, any_live, rows = locate_rows(tiles, matrix_rows, tile, TILE)
    if any_live:
        codes, scale_bytes = _load(q, _origin(source, rows), rows, start, K, COLUMNS)
        scales = decode_e4m3(scale_bytes)
        if factors is not None:
            peak = tl.load(peaks + group)
            scales *= tl.where(peak > 0, tl.div_rn(tl.load(factors + rows[0], rows[2], other=0), peak), 0.0)
        values = operand_values(codes, scales, out.dtype.element_ty)
        column = start + tl.arange(0, COLUMNS)[None, :]
        out += (tile // (RUN // TILE)).to(tl.int64) * K * RUN + tile % (RUN // TILE) * TILE
        tl.store(out + column.to(tl.int64) * RUN + tl.arange(0, TILE)[:, None], values, column < K)


def gather(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Encoded:
    shape = gathered_shape(q, source)
    out = Encoded.empty(shape, q.codes, outputs, groups)
    outer_scale = q.row_scales().flatten()
    rows, columns = 32, 256
    gather_kernel[(tile_count(shape, groups) * TILE_ROWS // rows * triton.cdiv(shape[-1], columns),)](
        _stored(q), outer_scale, outer_scale.stride(0), source, None if groups is None else groups.tiles, shape[-2],
        sink(out), shape[-1], rows, columns,
    )  # fmt: skip
    return out


def gather_transposed(
    q: QTensor,
    source: Tensor | None,
    groups: Groups | None,
    dtype: torch.dtype,
    fold: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    shape = gathered_shape(q, source)
    out = q.codes.new_empty(transposed_shape(shape, groups), dtype=dtype)
    columns = 128
    gather_transposed_kernel[(tile_count(shape, groups) * triton.cdiv(shape[-1], columns),)](
        _stored(q), source, None if groups is None else groups.tiles, shape[-2], *(fold or (None, None)),
        out, shape[-1], out.shape[2], columns, num_warps=8,
    )  # fmt: skip
    return out
