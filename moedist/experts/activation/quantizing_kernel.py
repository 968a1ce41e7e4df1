"""Kernels of quantizing.py. A program owns a few whole rows of z. A row has PARTS parts (gate, up) of WIDTH blocks."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moedist.experts.activation import functions
from moedist.experts.activation.functions_device import apply
from moedist.experts.activation.quantizing import empty_hidden, empty_hidden_gradients
from moedist.quant.blocks_device import WARP, largest_along, load_blocks, locate_blocks, row_sums, row_tiling
from moedist.quant.formats.arithmetic_device import BLOCK, GAIN, outer_scales
from moedist.quant.formats.floats_device import amax, larger
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.outputs import Operand, Outputs, Quantized
from moedist.quant.outputs_device import Sink, quantize_into, sink, store_outer, store_padding
from moedist.runtime.kernels.launch import Kernel, kernel


@triton.jit
def _forward(
    z: tl.tensor, z_scale: tl.tensor, rows: tl.tuple, block: tl.tensor,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    index, mask = rows[0] * PARTS * WIDTH + block, rows[2] & (block < WIDTH)
    gate, up = load_blocks(z, index, mask), load_blocks(z, index + (PARTS - 1) * WIDTH, mask)
    if z_scale is not None:
        scale = tl.load(z_scale + rows[0], mask, other=0)[:, None] * GAIN
        gate, up = gate * scale, up * scale
    return apply(gate, up, ACTIVATION)


@triton.jit
def _backward(
    z: tl.tensor, z_scale: tl.tensor, dh: tl.tensor, rows: tl.tuple, block: tl.tensor,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return h, the two halves of dz, and each thread's share of dw."""
    h, by_gate, by_up = _forward(z, z_scale, rows, block, ACTIVATION, PARTS, WIDTH)
    d = load_blocks(dh, rows[0] * WIDTH + block, rows[2] & (block < WIDTH))
    return h, d * by_gate, d * by_up, tl.sum(d * h, 1)


@kernel()
def activate_quantized_kernel(
    z: tl.tensor, out: Sink, tiles: tl.tensor,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    _, any_live, rows, first = locate_blocks(tiles, 0, ROWS, BLOCKS)
    if any_live:
        largest = tl.zeros(first.shape, tl.float32)
        for start in range(0, WIDTH, BLOCKS):
            largest = larger(largest, amax(_forward(z, None, rows, start + first, ACTIVATION, PARTS, WIDTH)[0], 1))
        outer = outer_scales(largest_along(largest, 1, ROWS), out.format)
        for start in range(0, WIDTH, BLOCKS):
            block = start + first
            h = _forward(z, None, rows, block, ACTIVATION, PARTS, WIDTH)[0]
            quantize_into(out, rows, block, rows[2] & (block < WIDTH), h, amax(h, 1), outer, None, WIDTH)
        store_outer(out, rows, first, outer[1])
    store_padding(out, rows, first, WIDTH, BLOCKS)


@kernel()
def activate_backward_quantized_kernel(
    z: tl.tensor, z_scale: tl.tensor, dh: tl.tensor, h_out: Sink, dz_out: Sink, d_weights: tl.tensor, seed: tl.tensor,
    tiles: tl.tensor,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    _, any_live, rows, first = locate_blocks(tiles, 0, ROWS, BLOCKS)
    if any_live:
        dw = tl.zeros(first.shape, tl.float32)
        h_largest, dz_largest = dw, dw
        for start in range(0, WIDTH, BLOCKS):
            h, d_gate, d_up, dot = _backward(z, z_scale, dh, rows, start + first, ACTIVATION, PARTS, WIDTH)
            h_largest = larger(h_largest, amax(h, 1))
            dz_largest = larger(dz_largest, larger(amax(d_gate, 1), amax(d_up, 1)) if PARTS == 2 else amax(d_up, 1))
            dw += dot
        h_outer = outer_scales(largest_along(h_largest, 1, ROWS), h_out.format)
        dz_outer = outer_scales(largest_along(dz_largest, 1, ROWS), dz_out.format)
        dw = row_sums(dw, ROWS)
        for start in range(0, WIDTH, BLOCKS):
            block = start + first
            mask = rows[2] & (block < WIDTH)
            h, d_gate, d_up, dot = _backward(z, z_scale, dh, rows, block, ACTIVATION, PARTS, WIDTH)
            quantize_into(h_out, rows, block, mask, h, amax(h, 1), h_outer, None, WIDTH)
            if PARTS == 2:
                quantize_into(dz_out, rows, block, mask, d_gate, amax(d_gate, 1), dz_outer, seed, 2 * WIDTH)
                block += WIDTH
            quantize_into(dz_out, rows, block, mask, d_up, amax(d_up, 1), dz_outer, seed, PARTS * WIDTH)
        store_outer(h_out, rows, first, h_outer[1])
        store_outer(dz_out, rows, first, dz_outer[1])
        tl.store(d_weights + rows[0], dw, rows[2] & (first == 0))
    store_padding(h_out, rows, first, WIDTH, BLOCKS)
    store_padding(dz_out, rows, first, PARTS * WIDTH, BLOCKS)


def _launch(function: Kernel, z: Tensor, groups: Groups, activation: str, tiling: dict[str, Any], *args: Any) -> None:
    grid, parts = (groups.tile_count * TILE_ROWS // tiling["ROWS"],), functions.PARTS[activation]
    function[grid](z, *args, groups.tiles, activation, parts, z.shape[1] // parts // BLOCK.value, **tiling)


def activate_quantized(z: Tensor, groups: Groups, activation: str, outputs: Outputs) -> Quantized:
    width = z.shape[1] // functions.PARTS[activation]
    h = empty_hidden(z, groups, activation, outputs)
    tiling = row_tiling(width, 512, busy=0.8, threads=WARP) if outputs.format.four_over_six else row_tiling(width, 512)
    _launch(activate_quantized_kernel, z, groups, activation, tiling, sink(h))
    return h


def activate_backward_quantized(
    z: Operand,
    dh: Tensor,
    groups: Groups,
    activation: str,
    h_outputs: Outputs,
    dz_outputs: Outputs,
    seed: Tensor | None,
) -> tuple[Quantized, Quantized, Tensor]:
    h, dz, d_weights = empty_hidden_gradients(z, dh, groups, activation, h_outputs, dz_outputs)
    arguments = z.scale, dh, sink(h), sink(dz), d_weights, seed
    _launch(
        activate_backward_quantized_kernel, z.values, groups, activation, row_tiling(dh.shape[1], busy=0.8), *arguments
    )
    return h, dz, d_weights
