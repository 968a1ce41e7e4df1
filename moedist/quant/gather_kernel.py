"""Kernels of gather.py."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.launch import kernel
from moedist.quant.blocks_device import locate_blocks, streaming_tiling
from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.encoded_device import (
    Sink,
    blocked_offset,
    operand_scales,
    sink,
    store_operand,
    store_outer,
    store_packed,
    store_padding,
)
from moedist.quant.gather import gathered_shape, transposed_shape
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import TILE, locate_rows
from moedist.quant.layout import tile_count
from moedist.quant.nvfp4_device import BLOCK, decode_e2m1, decode_e4m3, decode_words
from moedist.quant.qtensor import QTensor
from moedist.sizes import cdiv

TRANSPOSE_TILING = {"BLOCKS": 16, "num_warps": 4}


class Stored(NamedTuple):
    """A `QTensor` as a kernel argument, with each block's codes as one int64. Blocked scales have no stride."""

    blocks: Any
    blocks_stride: Any
    scales: Any
    scales_stride: Any


def _stored(q: QTensor) -> Stored:
    blocks = q.codes.view(torch.int64)
    return Stored(blocks, blocks.stride(-2), q.scales, q.scales.stride(-2) if q.layout == "plain" else None)


@triton.jit
def _origin(source: tl.tensor, rows: tl.tuple) -> tl.tensor:
    row = rows[0]
    if source is not None:
        row = tl.load(source + row, rows[2], other=0).to(tl.int64)
    return row


@triton.jit
def _load(q: Stored, origin: tl.tensor, rows: tl.tuple, block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The two words and the scale byte of each block, zero outside the real rows and columns."""
    mask = rows[2] & (block < WIDTH)
    codes = tl.load(q.blocks + origin * q.blocks_stride + block, mask, other=0)
    at = blocked_offset(rows[1], block, WIDTH) if q.scales_stride is None else origin * q.scales_stride + block
    return codes.to(tl.int32), (codes >> 32).to(tl.int32), tl.load(q.scales + at, mask, other=0)


@kernel("matrix_rows")
def gather_kernel(
    q: Stored, outer_scale: tl.tensor, outer_stride: tl.tensor, source: tl.tensor, tiles: tl.tensor,
    matrix_rows: tl.tensor, out: Sink, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    _, any_live, rows, first = locate_blocks(tiles, matrix_rows, ROWS, BLOCKS)
    if any_live:
        origin = _origin(source, rows)
        outer = tl.load(outer_scale + origin * outer_stride, rows[2])
        ahead = _load(q, origin, rows, first, WIDTH)
        for start in range(0, WIDTH, BLOCKS):
            block = start + first
            mask = rows[2] & (block < WIDTH)
            words, scales = tl.join(ahead[0], ahead[1]), ahead[2]
            ahead = _load(q, origin, rows, block + BLOCKS, WIDTH)
            if out.words is not None:
                store_packed(out, rows, block, mask, words, scales, WIDTH)
            if out.operand is not None:
                store_operand(out, rows, block, mask, decode_words(words), decode_e4m3(scales), WIDTH)
        store_outer(out, rows, first, outer)
    store_padding(out, rows, first, WIDTH, BLOCKS)


@kernel("matrix_rows")
def gather_transposed_kernel(
    q: Stored, source: tl.tensor, tiles: tl.tensor, matrix_rows: tl.tensor, factors: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, RUN: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Blocks are unpacked along a third axis, so that what crosses between threads is packed codes, not values."""
    STEPS: tl.constexpr = (WIDTH + BLOCKS - 1) // BLOCKS
    tile, step = tl.program_id(0) // STEPS, tl.arange(0, TILE)[:, None]
    block = tl.program_id(0) % STEPS * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    _, any_live, rows = locate_rows(tiles, matrix_rows, tile, step, TILE)
    if any_live:
        first, second, scale_bytes = _load(q, _origin(source, rows), rows, block, WIDTH)
        scales = decode_e4m3(scale_bytes)
        if factors is not None:
            scales *= tl.load(factors + rows[0], rows[2], other=0)
        scales = operand_scales(scales, out)
        out += (tile // (RUN // TILE)).to(tl.int64) * (WIDTH * BLOCK * RUN) + tile % (RUN // TILE) * TILE
        element = tl.arange(0, BLOCK)[None, None, :]
        values = decode_e2m1(tl.where(element < 8, first[:, :, None], second[:, :, None]), element % 8)
        column = block.to(tl.int64)[:, :, None] * BLOCK + element
        tl.store(out + column * RUN + step[:, :, None], values * scales[:, :, None], (block < WIDTH)[:, :, None])


def gather(q: QTensor, source: Tensor | None, groups: Groups | None, outputs: Outputs) -> Encoded:
    shape = gathered_shape(q, source)
    out = Encoded.empty(shape, q.codes, outputs, groups)
    outer_scale, tiling = q.row_scales().flatten(), streaming_tiling(shape[-1])
    gather_kernel[(tile_count(shape, groups) * TILE_ROWS // tiling["ROWS"],)](
        _stored(q), outer_scale, outer_scale.stride(0), source, None if groups is None else groups.tiles, shape[-2],
        sink(out), shape[-1] // BLOCK.value, **tiling,
    )  # fmt: skip
    return out


def gather_transposed(
    q: QTensor, source: Tensor | None, groups: Groups | None, dtype: torch.dtype, factors: Tensor | None = None
) -> Tensor:
    shape = gathered_shape(q, source)
    out, width = q.codes.new_empty(transposed_shape(shape, groups), dtype=dtype), shape[-1] // BLOCK.value
    gather_transposed_kernel[(tile_count(shape, groups) * cdiv(width, TRANSPOSE_TILING["BLOCKS"]),)](
        _stored(q), source, None if groups is None else groups.tiles, shape[-2], factors, out, width, out.shape[2],
        **TRANSPOSE_TILING,
    )  # fmt: skip
    return out
