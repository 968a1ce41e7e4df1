"""Kernel of place.py."""

from typing import Any

import triton.language as tl
from torch import Tensor

from moedist.quant.formats.layout_device import padded_columns, scale_offset
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import locate_rows
from moedist.quant.qtensor import QTensor
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

ROWS, STEP_BYTES = 32, 256  # a program's rows, and the bytes that it copies of each at a time


@kernel("count", "first")
def place_rows_kernel(
    given: tl.tuple, strides: tl.tuple, out: tl.tuple, tiles: tl.tensor, shifts: tl.tensor, pairs: tl.tuple,
    count: tl.tensor, first: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, SCALES: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, SCALE_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`given`, `strides` and `out` have the values or codes, the block scales and the outer scales."""
    group, any_live, rows = locate_rows(tiles, count, tl.program_id(0), tl.arange(0, ROWS)[:, None], ROWS)
    if any_live:
        row, padded_row, live = rows
        if tiles is None:
            place = row + first
        else:
            place = row + tl.load(shifts + group)
            source, weights, joined_source, joined_weights = pairs
            tl.store(joined_source + place, tl.load(source + row, live) + first, live)
            tl.store(joined_weights + place, tl.load(weights + row, live), live)
        if given[2] is not None:
            tl.store(out[2] + place, tl.load(given[2] + row * strides[2], live), live)
        for start in range(0, WIDTH, STEP):
            column = start + tl.arange(0, STEP)[None, :]
            mask = live & (column < WIDTH)
            tl.store(out[0] + place * WIDTH + column, tl.load(given[0] + row * strides[0] + column, mask), mask)
        if given[1] is not None:
            for start in range(0, SCALES, SCALE_STEP):
                column = start + tl.arange(0, SCALE_STEP)[None, :]
                mask = live & (column < SCALES)
                if LAYOUT == "plain":
                    at = row * strides[1] + column
                else:
                    at = scale_offset(padded_row, column, padded_columns(SCALES, LAYOUT), LAYOUT)
                tl.store(out[1] + place * SCALES + column, tl.load(given[1] + at, mask), mask)


def _fields(rows: Tensor | QTensor) -> tuple[Any, Any, Any]:
    if isinstance(rows, Tensor):
        return rows, None, None
    return rows.codes, rows.scales if rows.number_format.block else None, rows.outer_scale


def _place(rows: Tensor | QTensor, out: Tensor | QTensor, tile_count: int, *pairs: Any, first: int) -> None:
    given, joined = _fields(rows), _fields(out)
    strides = tuple(0 if field is None else field.stride(0) for field in given)
    (count, width), scales = given[0].shape, 0 if joined[1] is None else joined[1].shape[1]
    place_rows_kernel[(tile_count * (TILE_ROWS // ROWS),)](
        given, strides, joined, *pairs, count, first, getattr(rows, "layout", "") if scales else "", width, scales,
        ROWS, STEP_BYTES // given[0].itemsize, min(64, next_power_of_2(max(scales, 1))),
    )  # fmt: skip


def place_rows(rows: Tensor | QTensor, out: Tensor | QTensor, first: int) -> None:
    _place(rows, out, cdiv(rows.shape[0], TILE_ROWS), None, None, None, first=first)


def place_pairs(
    rows: Tensor | QTensor, out: Tensor | QTensor, groups: Groups, shifts: Tensor, pairs: tuple[Tensor, Tensor],
    joined_pairs: tuple[Tensor, Tensor], first: int,
) -> None:  # fmt: skip
    _place(rows, out, groups.tile_count, groups.tiles, shifts, (*pairs, *joined_pairs), first=first)
