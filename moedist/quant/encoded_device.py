"""Device code that fills the buffers of an `Encoded`: the shared end of every quantizing and gathering kernel.

`rows` is the triple that `locate_rows` returns. K is the width of the whole matrix.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moedist.quant.encoded import E4M3_GAIN, Encoded
from moedist.quant.noise_device import noise_at
from moedist.quant.nvfp4_device import BLOCK, decode_e2m1, encode, encode_e4m3, pack_codes, times_blocks

GAIN = tl.constexpr(E4M3_GAIN)


class Sink(NamedTuple):
    """An `Encoded` as a kernel argument. Buffers that are not wanted are None."""

    words: Any
    plain_scales: Any
    blocked_scales: Any
    outer_scale: Any
    operand: Any


def sink(out: Encoded) -> Sink:
    words = None if out.codes is None else out.codes.view(torch.int32)
    plain, blocked = (out.scales, None) if out.layout == "plain" else (None, out.scales)
    return Sink(words, plain, blocked, out.outer_scale if out.outer == "row" else None, out.values)


@triton.jit
def blocked_offset(padded_row: tl.tensor, block: tl.tensor, K: tl.constexpr) -> tl.tensor:
    atom = padded_row // 128 * ((K + 4 * BLOCK - 1) // (4 * BLOCK)) + block // 4
    return atom * 512 + padded_row % 32 * 16 + padded_row % 128 // 32 * 4 + block % 4


@triton.jit
def operand_values(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Codes [R, C] and float32 block scales [R, C/16] as the values of an `Operand`."""
    if DTYPE.is_fp8():
        scales = scales * (1 / GAIN)
    return times_blocks(decode_e2m1(codes), scales).to(DTYPE)


@triton.jit
def store_scales(
    out: Sink, rows: tl.tuple, start: tl.tensor, scales: tl.tensor, END: tl.constexpr, K: tl.constexpr
) -> None:
    """Store scale bytes from column `start` up to END. They must be zero beyond the real rows and columns."""
    row, padded_row, live = rows
    block = start // BLOCK + tl.arange(0, scales.shape[1])[None, :]
    if out.plain_scales is not None:
        tl.store(out.plain_scales + row * (K // BLOCK) + block, scales, live & (block < END // BLOCK))
    if out.blocked_scales is not None:
        BLOCKS: tl.constexpr = (K + 4 * BLOCK - 1) // (4 * BLOCK) * 4 if END == K else END // BLOCK
        tl.store(out.blocked_scales + blocked_offset(padded_row, block, K), scales, block < BLOCKS)


@triton.jit
def store_padding(out: Sink, rows: tl.tuple, K: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """All that rows which are only padding need: zeros in blocked scales."""
    if out.blocked_scales is not None:
        for start in range(0, K, COLUMNS):
            store_scales(out, rows, start, tl.zeros((rows[0].shape[0], COLUMNS // BLOCK), tl.uint8), K, K)


@triton.jit
def store_outer(out: Sink, rows: tl.tuple, outer_decode: tl.tensor) -> None:
    if out.outer_scale is not None:
        tl.store(out.outer_scale + rows[0], outer_decode, rows[2])


@triton.jit
def store_codes(
    out: Sink, rows: tl.tuple, start: tl.tensor, codes: tl.tensor, scales: tl.tensor, END: tl.constexpr, K: tl.constexpr
) -> None:
    """Store codes [R, C] from column `start` up to END: packed, decoded with their float32 scales, or both."""
    row, _, live = rows
    if out.words is not None:
        word = start // 8 + tl.arange(0, codes.shape[1] // 8)[None, :]
        tl.store(out.words + row * (K // 8) + word, pack_codes(codes), live & (word < END // 8))
    if out.operand is not None:
        column = start + tl.arange(0, codes.shape[1])[None, :]
        values = operand_values(codes, scales, out.operand.dtype.element_ty)
        tl.store(out.operand + row * K + column, values, live & (column < END))


@triton.jit
def quantize_into(
    out: Sink, rows: tl.tuple, start: tl.tensor, x: tl.tensor, outer: tl.tuple, seed: tl.tensor,
    END: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize float32 x [R, C], which is zero outside the real rows and from column END on, and store it."""
    noise = None
    if seed is not None:
        noise = noise_at(seed, rows[0], start + tl.arange(0, x.shape[1])[None, :])
    codes, scales = encode(x, outer, noise, BLOCK_ROWS)
    store_codes(out, rows, start, codes, scales, END, K)
    store_scales(out, rows, start, encode_e4m3(scales), END, K)
