"""Kernels of plain.py. A program owns a few whole rows of z. A row has PARTS parts (gate, up) of WIDTH values."""

import triton
import triton.language as tl
from torch import Tensor

from moedist.experts.activation import functions
from moedist.experts.activation.functions_device import apply
from moedist.experts.activation.plain import NARROW_FLOOR, empty_gradients, empty_narrow, hidden_shape
from moedist.quant.formats.arithmetic_device import GAIN
from moedist.quant.formats.floats_device import E4M3_MAX, amax, larger
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import locate_rows
from moedist.quant.outputs import Operand
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

ROWS, COLUMNS, FLOOR = tl.constexpr(4), tl.constexpr(256), tl.constexpr(NARROW_FLOOR)
PIECE = tl.constexpr(1024)


@triton.jit
def _rows(tiles: tl.tensor) -> tl.tuple:
    """Return whether any of this program's rows exists, the rows [ROWS, 1], and which of them exist."""
    _, any_live, rows = locate_rows(tiles, 0, tl.program_id(0), tl.arange(0, ROWS)[:, None], ROWS)
    return any_live, rows[0], rows[2]


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, other=0.0).to(tl.float32)


@kernel()
def activate_kernel(
    z: tl.tensor, h: tl.tensor, tiles: tl.tensor, ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    any_live, row, live = _rows(tiles)
    if any_live:
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            at, mask = z + row * PARTS * WIDTH + column, live & (column < WIDTH)
            gate, up = _load(at, mask), _load(at + (PARTS - 1) * WIDTH, mask)
            tl.store(h + row * WIDTH + column, apply(gate, up, ACTIVATION)[0], mask)


@kernel()
def activate_all_kernel(
    z: tl.tensor, h: tl.tensor, ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """A program owns only a piece of one row, since there may be no more rows than one token's experts."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    at, mask = z + row * PARTS * WIDTH + column, column < WIDTH
    gate, up = _load(at, mask), _load(at + (PARTS - 1) * WIDTH, mask)
    tl.store(h + row * WIDTH + column, apply(gate, up, ACTIVATION)[0], mask)


@kernel()
def activate_backward_kernel(
    z: tl.tensor, z_scale: tl.tensor, dh: tl.tensor, weights: tl.tensor, h_out: tl.tensor, dz_out: tl.tensor,
    d_weights: tl.tensor, tiles: tl.tensor, ACTIVATION: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    any_live, row, live = _rows(tiles)
    if any_live:
        w = _load(weights + row, live)
        scale = 1.0 if z_scale is None else _load(z_scale + row, live) * GAIN
        dw = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            at, mask = row * PARTS * WIDTH + column, live & (column < WIDTH)
            up_at = at + (PARTS - 1) * WIDTH
            h, by_gate, by_up = apply(_load(z + at, mask) * scale, _load(z + up_at, mask) * scale, ACTIVATION)
            d = _load(dh + row * WIDTH + column, mask)
            dw += d * h
            tl.store(h_out + row * WIDTH + column, h * w, mask)
            if PARTS == 2:
                tl.store(dz_out + at, d * by_gate * w, mask)
            tl.store(dz_out + up_at, d * by_up * w, mask)
        tl.store(d_weights + row, tl.sum(dw, 1, keep_dims=True), live)


@kernel()
def narrow_kernel(z: tl.tensor, out: tl.tensor, scales: tl.tensor, tiles: tl.tensor, WIDTH: tl.constexpr) -> None:
    any_live, row, live = _rows(tiles)
    if any_live:
        largest = tl.full((ROWS, COLUMNS), FLOOR, tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            largest = larger(largest, tl.abs(_load(z + row * WIDTH + column, live & (column < WIDTH))))
        scale = amax(largest, 1)[:, None] * (1 / E4M3_MAX)
        inverse = tl.div_rn(1.0, scale)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            at, mask = row * WIDTH + column, live & (column < WIDTH)
            tl.store(out + at, _load(z + at, mask) * inverse, mask)
        tl.store(scales + row, scale * (1 / GAIN), live)


def _grid(groups: Groups) -> tuple[int]:
    return (groups.tile_count * TILE_ROWS // ROWS.value,)


def activate(z: Tensor, groups: Groups, activation: str) -> Tensor:
    h = z.new_empty(hidden_shape(z, activation))
    activate_kernel[_grid(groups)](z, h, groups.tiles, activation, functions.PARTS[activation], h.shape[1])
    return h


def activate_all(z: Tensor, activation: str) -> Tensor:
    parts = functions.PARTS[activation]
    h = z.new_empty(z.shape[0], z.shape[1] // parts)
    activate_all_kernel[z.shape[0], cdiv(h.shape[1], PIECE.value)](z, h, activation, parts, h.shape[1])
    return h


def activate_backward(
    z: Operand, dh: Tensor, weights: Tensor, groups: Groups, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    out = empty_gradients(z, dh, weights)
    activate_backward_kernel[_grid(groups)](
        z.values, z.scale, dh, weights, *out, groups.tiles, activation, functions.PARTS[activation], dh.shape[1]
    )
    return out


def narrow(z: Tensor, groups: Groups) -> Operand:
    out = empty_narrow(z, groups)
    narrow_kernel[_grid(groups)](z, out.values, out.scale, groups.tiles, z.shape[1])
    return out
