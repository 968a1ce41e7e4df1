"""Kernels of activation.py. A program owns a few whole rows of z, whose halves are WIDTH wide."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.encode_kernel import larger, load_columns, row_tiling
from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.encoded_device import Sink, quantize_into, sink, store_outer, store_padding
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import locate_rows
from moedist.quant.nvfp4_device import outer_scales


@triton.jit
def _swiglu(z: tl.tensor, rows: tl.tuple, start: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """h [ROWS, COLUMNS], and its derivatives by the gate and by the up half, which the compiler drops if unused."""
    row, _, live = rows
    gate = load_columns(z + row * 2 * WIDTH, live, start, WIDTH, COLUMNS)
    up = load_columns(z + row * 2 * WIDTH + WIDTH, live, start, WIDTH, COLUMNS)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    return silu * up, up * (sigmoid + silu * (1 - sigmoid)), silu


@triton.jit
def _swiglu_backward(
    z: tl.tensor, dh: tl.tensor, rows: tl.tuple, start: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """h, the two halves of dz, and this step's share of dw [ROWS, 1]."""
    h, by_gate, by_up = _swiglu(z, rows, start, WIDTH, COLUMNS)
    d = load_columns(dh + rows[0] * WIDTH, rows[2], start, WIDTH, COLUMNS)
    return h, d * by_gate, d * by_up, tl.sum(d * h, 1, keep_dims=True)


@triton.jit
def _store(rows: tl.tensor, live: tl.tensor, start: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = start + tl.arange(0, x.shape[1])[None, :]
    tl.store(rows + column, x, live & (column < WIDTH))


@triton.jit
def activate_kernel(
    z: tl.tensor, h: tl.tensor, tiles: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    _, any_live, rows = locate_rows(tiles, 0, tl.program_id(0), ROWS)
    if any_live:
        for start in range(0, WIDTH, COLUMNS):
            _store(h + rows[0] * WIDTH, rows[2], start, _swiglu(z, rows, start, WIDTH, COLUMNS)[0], WIDTH)


@triton.jit
def activate_backward_kernel(
    z: tl.tensor, dh: tl.tensor, weights: tl.tensor, h_out: tl.tensor, dz_out: tl.tensor, d_weights: tl.tensor,
    tiles: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    _, any_live, rows = locate_rows(tiles, 0, tl.program_id(0), ROWS)
    row, live = rows[0], rows[2]
    if any_live:
        w = tl.load(weights + row, live, other=0)
        dw = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            h, d_gate, d_up, dot = _swiglu_backward(z, dh, rows, start, WIDTH, COLUMNS)
            dw += dot
            _store(h_out + row * WIDTH, live, start, h * w, WIDTH)
            _store(dz_out + row * 2 * WIDTH, live, start, d_gate * w, WIDTH)
            _store(dz_out + row * 2 * WIDTH + WIDTH, live, start, d_up * w, WIDTH)
        tl.store(d_weights + row, dw, live)


@triton.jit
def activate_quantized_kernel(
    z: tl.tensor, out: Sink, tiles: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    _, any_live, rows = locate_rows(tiles, 0, tl.program_id(0), ROWS)
    if not any_live:
        store_padding(out, rows, WIDTH, COLUMNS)
        return
    largest = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        largest = larger(largest, _swiglu(z, rows, start, WIDTH, COLUMNS)[0])
    outer = outer_scales(largest)
    for start in range(0, WIDTH, COLUMNS):
        quantize_into(out, rows, start, _swiglu(z, rows, start, WIDTH, COLUMNS)[0], outer, None, WIDTH, WIDTH, 1)
    store_outer(out, rows, outer[1])


@triton.jit
def activate_backward_quantized_kernel(
    z: tl.tensor, dh: tl.tensor, h_out: Sink, dz_out: Sink, d_weights: tl.tensor, seed: tl.tensor, tiles: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    _, any_live, rows = locate_rows(tiles, 0, tl.program_id(0), ROWS)
    if not any_live:
        store_padding(h_out, rows, WIDTH, COLUMNS)
        store_padding(dz_out, rows, 2 * WIDTH, COLUMNS)
        return
    dw = tl.zeros((ROWS, 1), tl.float32)
    h_largest, dz_largest = dw, dw
    for start in range(0, WIDTH, COLUMNS):
        h, d_gate, d_up, dot = _swiglu_backward(z, dh, rows, start, WIDTH, COLUMNS)
        h_largest, dz_largest = larger(h_largest, h), larger(larger(dz_largest, d_gate), d_up)
        dw += dot
    h_outer, dz_outer = outer_scales(h_largest), outer_scales(dz_largest)
    for start in range(0, WIDTH, COLUMNS):
        h, d_gate, d_up, dot = _swiglu_backward(z, dh, rows, start, WIDTH, COLUMNS)
        quantize_into(h_out, rows, start, h, h_outer, None, WIDTH, WIDTH, 1)
        quantize_into(dz_out, rows, start, d_gate, dz_outer, seed, WIDTH, 2 * WIDTH, 1)
        quantize_into(dz_out, rows, WIDTH + start, d_up, dz_outer, seed, 2 * WIDTH, 2 * WIDTH, 1)
    store_outer(h_out, rows, h_outer[1])
    store_outer(dz_out, rows, dz_outer[1])
    tl.store(d_weights + rows[0], dw, rows[2])


def _launch(kernel: Any, z: Tensor, groups: Groups, tiling: dict[str, Any], *args: Any) -> None:
    kernel[(len(groups.tiles) * TILE_ROWS // tiling["ROWS"],)](z, *args, groups.tiles, z.shape[1] // 2, **tiling)


STREAMING = {"ROWS": 4, "COLUMNS": 256}


def activate(z: Tensor, groups: Groups) -> Tensor:
    h = z.new_empty(len(z), z.shape[1] // 2)
    _launch(activate_kernel, z, groups, STREAMING, h)
    return h


def activate_backward(z: Tensor, dh: Tensor, weights: Tensor, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    out = torch.empty_like(dh), torch.empty_like(z), torch.empty_like(weights)
    _launch(activate_backward_kernel, z, groups, STREAMING, dh, weights, *out)
    return out


def activate_quantized(z: Tensor, groups: Groups, outputs: Outputs) -> Encoded:
    h = Encoded.empty((len(z), z.shape[1] // 2), z, outputs, groups)
    _launch(activate_quantized_kernel, z, groups, row_tiling(z.shape[1] // 2), sink(h))
    return h


def activate_backward_quantized(
    z: Tensor, dh: Tensor, groups: Groups, h_outputs: Outputs, dz_outputs: Outputs, seed: Tensor | None
) -> tuple[Encoded, Encoded, Tensor]:
    h, dz = Encoded.empty(dh.shape, z, h_outputs, groups), Encoded.empty(z.shape, z, dz_outputs, groups)
    d_weights = z.new_empty(len(z), dtype=torch.float32)
    tiling = row_tiling(dh.shape[1], 1024)
    _launch(activate_backward_quantized_kernel, z, groups, tiling, dh, sink(h), sink(dz), d_weights, seed)
    return h, dz, d_weights
