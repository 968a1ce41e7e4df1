"""Device code that fills the buffers of a `Quantized`: the shared end of every quantizing and gathering kernel.

`rows` is the triple (row, padded row, row exists) from `locate_rows`, `block` is the index of each thread's 16 values
in its row, and WIDTH is the number of such blocks in a row.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from moedist.quant.blocks_device import largest_along, store_blocks
from moedist.quant.formats.arithmetic import SCALE_CARRIES
from moedist.quant.formats.arithmetic_device import GAIN, encode, threads_per_scale
from moedist.quant.formats.layout_device import padded_columns, scale_offset
from moedist.quant.formats.rounding_device import noise_at
from moedist.quant.outputs import Quantized

constant = functools.cache(tl.constexpr)  # the same object each time, which a launch's key compares quickly


class Sink(NamedTuple):
    """A `Quantized` as a kernel argument. Buffers that are not wanted are None, and the last three are constants."""

    words: Any
    scales: Any
    row_scales: Any
    operand: Any
    format: Any
    layout: Any
    carry: Any


def sink(out: Quantized) -> Sink:
    outputs = out.outputs
    return Sink(
        None if out.codes is None else out.codes.view(torch.int32),
        out.scales if outputs.format.block else None,
        out.outer_scale if out.outer == "row" else None,
        None if outputs.codes_are_operand else out.values,
        constant(outputs.format.name),
        constant(outputs.layout or "plain"),
        constant(SCALE_CARRIES[outputs.scale_rounding]),
    )


@triton.jit
def operand_scales(scales: tl.tensor, operand: tl.tensor) -> tl.tensor:
    """Divide block scales by the gain of the dtype that `operand` points to; see `gain` in outputs.py."""
    return scales * (1 / GAIN if operand.dtype.element_ty.is_fp8() else 1.0)


@triton.jit
def store_scales(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store int32 scale bytes [T] where `mask`."""
    SHARED: tl.constexpr = threads_per_scale(out.format)
    row = rows[0] if out.layout == "plain" else rows[1]
    at = scale_offset(row, block // SHARED, padded_columns(WIDTH // SHARED, out.layout), out.layout)
    tl.store(out.scales + at, scales.to(tl.uint8), mask & (block % SHARED == 0))


@triton.jit
def store_words(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, words: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store words [T, 2 or 4] where `mask`."""
    index = (rows[0] * WIDTH + block)[:, None] * words.shape[1] + tl.arange(0, words.shape[1])[None, :]
    tl.store(out.words + index, words, mask[:, None])


@triton.jit
def store_operand(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, values: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store the codes' values [T, 16] times their float32 scales [T] where `mask`."""
    store_blocks(out.operand, rows[0] * WIDTH + block, values * operand_scales(scales, out.operand)[:, None], mask)


@triton.jit
def store_padding(out: Sink, rows: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    """Zero the padding of laid-out scales: the rows past a group's end, and the columns past a row's end."""
    if out.scales is not None and out.layout != "plain":
        SHARED: tl.constexpr = threads_per_scale(out.format)
        PADDED: tl.constexpr = padded_columns(WIDTH // SHARED, out.layout) * SHARED
        for start in range(0, PADDED, BLOCKS):
            block = start + first
            padding = (block < PADDED) & ~(rows[2] & (block < WIDTH))
            store_scales(out, rows, block, padding, tl.zeros_like(block), WIDTH)


@triton.jit
def store_outer(out: Sink, rows: tl.tuple, first: tl.tensor, outer_decode: tl.tensor) -> None:
    if out.row_scales is not None:
        tl.store(out.row_scales + rows[0], outer_decode, rows[2] & (first == 0))


@triton.jit
def store_encoded(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, encoded: tl.tuple, WIDTH: tl.constexpr
) -> None:
    """Store the wanted ones of `encode`'s results where `mask`."""
    words, scale_bytes, values, scales = encoded
    if out.words is not None:
        store_words(out, rows, block, mask, words, WIDTH)
    if out.scales is not None:
        store_scales(out, rows, block, mask, scale_bytes, WIDTH)
    if out.operand is not None:
        store_operand(out, rows, block, mask, values, scales, WIDTH)


@triton.jit
def quantize_into(
    out: Sink, rows: tl.tuple, block: tl.tensor, mask: tl.tensor, x: tl.tensor, block_amax: tl.tensor, outer: tl.tuple,
    seed: tl.tensor, WIDTH: tl.constexpr, SQUARE: tl.constexpr = False,
) -> None:  # fmt: skip
    """Quantize float32 x [T, 16], stochastically if there is a seed, and store it where `mask`."""
    if threads_per_scale(out.format) == 2:
        block_amax = largest_along(block_amax, 1, block_amax.shape[0] // 2)
    noise = None
    if seed is not None:
        noise = noise_at(seed, rows[0], block)
    store_encoded(out, rows, block, mask, encode(x, block_amax, outer, noise, out.format, out.carry, SQUARE), WIDTH)
