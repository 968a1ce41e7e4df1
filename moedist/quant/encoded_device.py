"""Device code that fills the buffers of an `Encoded`: the shared end of every quantizing and gathering kernel.

`rows` is the triple of `locate_rows`, `block` is each thread's block in its row, and WIDTH is a row's count of blocks.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moedist.quant.blocks_device import store_blocks
from moedist.quant.encoded import E4M3_GAIN, Encoded
from moedist.quant.noise_device import noise_at
from moedist.quant.nvfp4_device import encode_e4m3, pack_codes, round_e2m1, scale_blocks

GAIN = tl.constexpr(E4M3_GAIN)


class Sink(NamedTuple):
    """An `Encoded` as a kernel argument. Buffers that are not wanted are None."""

    words: Any
    plain_scales: Any
    blocked_scales: Any
    row_scales: Any
    operand: Any


def sink(out: Encoded) -> Sink:
    words = None if out.codes is None else out.codes.view(torch.int32)
    plain, blocked = (out.scales, None) if out.layout == "plain" else (None, out.scales)
    return Sink(words, plain, blocked, out.outer_scale if out.outer == "row" else None, out.values)


@triton.jit
def blocked_offset(padded_row: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    row = (padded_row & 127).to(tl.int32)
    return (padded_row >> 7) * ((WIDTH + 3) // 4 * 512) + (
        (block >> 2) * 512 + (row & 31) * 16 + (row >> 5) * 4 + (block & 3)
    )


@triton.jit
def operand_scales(scales: tl.tensor, operand: tl.tensor) -> tl.tensor:
    """What the codes' values are multiplied by, for the operand that this pointer holds."""
    return scales * (1 / GAIN if operand.dtype.element_ty.is_fp8() else 1.0)


@triton.jit
def store_packed(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, words: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store words [T, 2] and scale bytes [T] where `mask`."""
    index = rows[0] * WIDTH + block
    tl.store(out.words + 2 * index[:, None] + tl.arange(0, 2)[None, :], words, mask[:, None])
    if out.plain_scales is not None:
        tl.store(out.plain_scales + index, scales, mask)
    else:
        tl.store(out.blocked_scales + blocked_offset(rows[1], block, WIDTH), scales, mask)


@triton.jit
def store_operand(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, values: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store the codes' values [T, 16] times their float32 scales [T] where `mask`."""
    store_blocks(out.operand, rows[0] * WIDTH + block, values * operand_scales(scales, out.operand)[:, None], mask)


@triton.jit
def store_padding(out: Sink, rows: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    """Zero the blocked scales that belong to no value: those of rows that are not real, and those past a row's end."""
    if out.blocked_scales is not None:
        PADDED: tl.constexpr = (WIDTH + 3) // 4 * 4
        for start in range(0, PADDED, BLOCKS):
            block = start + first
            padding = (block < PADDED) & ~(rows[2] & (block < WIDTH))
            tl.store(out.blocked_scales + blocked_offset(rows[1], block, WIDTH), 0, padding)


@triton.jit
def store_outer(out: Sink, rows: tl.tuple, first: tl.tensor, outer_decode: tl.tensor) -> None:
    if out.row_scales is not None:
        tl.store(out.row_scales + rows[0], outer_decode, rows[2] & (first == 0))


@triton.jit
def quantize_into(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple,
    seed: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize float32 x [T, 16], stochastically if there is a seed, and store it where `mask`."""
    x, scales = scale_blocks(x, block_amax, outer)
    noise = None
    if seed is not None:
        noise = noise_at(seed, rows[0], block)
    codes, values = round_e2m1(x, noise)
    if out.words is not None:
        store_packed(out, rows, block, mask, pack_codes(codes), encode_e4m3(scales), WIDTH)
    if out.operand is not None:
        store_operand(out, rows, block, mask, values, scales, WIDTH)
