"""Kernels of encode.py."""

import torch
import triton.language as tl
from torch import Tensor

from moedist.launch import kernel
from moedist.quant.blocks_device import (
    block_tiling,
    largest_along,
    load_blocks,
    locate_blocks,
    row_tiling,
    streaming_tiling,
)
from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.encoded_device import Sink, quantize_into, sink, store_outer, store_padding
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.layout import tile_count
from moedist.quant.nvfp4_device import BLOCK, amax, larger, outer_scales
from moedist.sizes import cdiv


@kernel("rows")
def row_amax_kernel(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + row[:, None] * K + column, (row < rows)[:, None] & (column < K), other=0)
        largest = larger(largest, tl.abs(values.to(tl.float32)))
    tl.store(out + row, amax(largest, 1), row < rows)


@kernel("count")
def outer_decode_kernel(shared_amax: tl.tensor, out: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> None:
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, outer_scales(tl.load(shared_amax + at, at < count, other=1))[1], at < count)


@kernel("matrix_rows")
def encode_kernel(
    x: tl.tensor, out: Sink, tiles: tl.tensor, matrix_rows: tl.tensor, shared_amax: tl.tensor, seed: tl.tensor,
    AMAX_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SQUARE: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    group, any_live, rows, first = locate_blocks(tiles, matrix_rows, ROWS, BLOCKS)
    row, live = rows[0], rows[2]
    if any_live:
        if shared_amax is None:
            largest = tl.zeros(first.shape, tl.float32)
            for start in range(0, WIDTH, BLOCKS):
                block = start + first
                largest = larger(largest, amax(load_blocks(x, row * WIDTH + block, live & (block < WIDTH)), 1))
            outer = outer_scales(largest_along(largest, 1, ROWS))
        else:
            outer = outer_scales(tl.load(shared_amax + group * AMAX_STRIDE))
        for start in range(0, WIDTH, BLOCKS):
            block = start + first
            mask = live & (block < WIDTH)
            values = load_blocks(x, row * WIDTH + block, mask)
            block_amax = largest_along(amax(values, 1), 0, ROWS) if SQUARE else amax(values, 1)
            quantize_into(out, rows, block, mask, values, block_amax, outer, seed, WIDTH)
        store_outer(out, rows, first, outer[1])
    store_padding(out, rows, first, WIDTH, BLOCKS)


def row_amax(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[:-1], dtype=torch.float32)
    columns = 1024 if x.shape[-1] % 1024 == 0 else 256
    rows = 4096 // columns
    row_amax_kernel[(cdiv(out.numel(), rows),)](x, out, out.numel(), x.shape[-1], rows, columns)
    return out


def encode(
    x: Tensor,
    outputs: Outputs,
    groups: Groups | None = None,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
    block_rows: int = 1,
) -> Encoded:
    out, width = Encoded.empty(x.shape, x, outputs, groups, None if amax is None else amax.shape), x.shape[-1]
    if amax is None:
        tiling = row_tiling(width, widest=64 if width <= 3072 else 128)
    else:
        outer_decode_kernel[(cdiv(amax.numel(), 128),)](amax, out.outer_scale, amax.numel(), 128)
        tiling = streaming_tiling(width) if block_rows == 1 else block_tiling(8, 8 * block_rows)
    encode_kernel[(tile_count(x.shape, groups) * TILE_ROWS // tiling["ROWS"],)](
        x, sink(out), None if groups is None else groups.tiles, x.shape[-2], amax, seed,
        int(out.outer == "group"), width // BLOCK.value, block_rows > 1, **tiling,
    )  # fmt: skip
    return out
