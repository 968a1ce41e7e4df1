"""Kernels of encode.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.encoded import Encoded, Outputs
from moedist.quant.encoded_device import Sink, quantize_into, sink, store_outer, store_padding
from moedist.quant.groups import TILE_ROWS, Groups
from moedist.quant.groups_kernel import locate_rows
from moedist.quant.layout import tile_count
from moedist.quant.nvfp4_device import amax, outer_scales


def row_tiling(width: int, elements: int = 2048) -> dict[str, Any]:
    """Launch options for a kernel that owns whole rows and needs their amax before it can write anything.

    A row that fits one step is read once, since the compiler merges the two passes. A wider one is read twice.
    """
    columns = max(64, triton.next_power_of_2(width))
    if columns > 4 * elements:
        columns = 2 * elements
    rows = max(1, elements // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": 4 * rows * columns // elements, "enable_fp_fusion": False}


@triton.jit
def load_columns(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """float32 [R, COLUMNS] from the rows that the pointers [R, 1] start, with zeros from column K on."""
    column = start + tl.arange(0, COLUMNS)[None, :]
    return tl.load(rows + column, live & (column < K), other=0).to(tl.float32)


@triton.jit
def larger(so_far: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Fold the rows of x [R, C] into their running amax [R, 1]."""
    return tl.maximum(so_far, amax(x, 1)[:, None], propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _row_amax(rows: tl.tensor, live: tl.tensor, K: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    largest = tl.zeros(rows.shape, tl.float32)
    for start in range(0, K, COLUMNS):
        largest = larger(largest, load_columns(rows, live, start, K, COLUMNS))
    return largest


@triton.jit(do_not_specialize=["rows"])
def row_amax_kernel(
    x: tl.tensor, out: tl.tensor, rows: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(out + row, _row_amax(x + row * K, row < rows, K, COLUMNS), row < rows)


@triton.jit(do_not_specialize=["matrix_rows"])
def encode_kernel(
    x: tl.tensor, out: Sink, tiles: tl.tensor, matrix_rows: tl.tensor, group_amax: tl.tensor, seed: tl.tensor,
    AMAX_STRIDE: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    group, any_live, rows = locate_rows(tiles, matrix_rows, tl.program_id(0), ROWS)
    row, _, live = rows
    if not any_live:
        store_padding(out, rows, K, COLUMNS)
        return
    if group_amax is None:
        outer = outer_scales(_row_amax(x + row * K, live, K, COLUMNS))
    else:
        outer = outer_scales(tl.load(group_amax + group * AMAX_STRIDE))
    for start in range(0, K, COLUMNS):
        values = load_columns(x + row * K, live, start, K, COLUMNS)
        quantize_into(out, rows, start, values, outer, seed, K, K, BLOCK_ROWS)
    store_outer(out, rows, outer[1])


def row_amax(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[:-1], dtype=torch.float32)
    tiling = row_tiling(x.shape[-1], 4096)
    tiling["num_warps"] = min(tiling["num_warps"], 8)
    row_amax_kernel[(triton.cdiv(out.numel(), tiling["ROWS"]),)](x, out, out.numel(), x.shape[-1], **tiling)
    return out


def encode(
    x: Tensor,
    outputs: Outputs,
    groups: Groups | None = None,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
    block_rows: int = 1,
) -> Encoded:
    out = Encoded.empty(x.shape, x, outputs, groups).with_outer(amax)
    tiling = row_tiling(x.shape[-1])
    if amax is not None:  # no step waits for a whole row, so narrow ones waste less on widths such as 768
        tiling |= {"ROWS": max(8, block_rows), "COLUMNS": 256, "num_warps": 4}
    encode_kernel[(tile_count(x.shape, groups) * TILE_ROWS // tiling["ROWS"],)](
        x, sink(out), None if groups is None else groups.tiles, x.shape[-2], amax, seed,
        int(out.outer == "group"), x.shape[-1], block_rows, **tiling,
    )  # fmt: skip
    return out
