"""Device code that gives each thread one block of 16 values at a step.

A program has T = ROWS × BLOCKS threads, and thread t takes row t // BLOCKS. Triton spreads an access over threads in
pieces of 16 bytes, so blocks are moved one such piece at a time: anything wider would split them between threads.
"""

from typing import Any

import triton
import triton.language as tl

from moedist.quant.formats import Format
from moedist.quant.formats.arithmetic_device import BLOCK
from moedist.quant.formats.floats_device import larger
from moedist.quant.groups_kernel import TILE, locate_rows
from moedist.runtime.kernels.shapes_device import halves, side_by_side
from moedist.runtime.sizes import cdiv, next_power_of_2, round_up

# The threads of a four-over-six program vote, which takes no barrier if they are one warp.
WARP = 32


def block_tiling(blocks: int, threads: int = 128) -> dict[str, Any]:
    """Launch options to take `blocks` blocks of a row at a step. FMA fusion is off, since it would change the codes."""
    rows = max(1, threads // blocks)
    return {"ROWS": rows, "BLOCKS": blocks, "num_warps": rows * blocks // 32, "enable_fp_fusion": False}


def streaming_tiling(width: int, threads: int = 128) -> dict[str, Any]:
    """Launch options for a kernel that reads each row once."""
    return block_tiling(32 if width % 512 == 0 else 16, threads)


def row_tiling(width: int, widest: int = 128, busy: float = 0.5, threads: int = 64) -> dict[str, Any]:
    """Launch options for a kernel that needs a row's amax before it can write anything.

    A row that fits one step is read once, as the compiler merges the two passes. Others are read again from cache.
    The step is the longest, of at most `widest` blocks, that keeps the share `busy` of the threads at work.
    """
    blocks = cdiv(width, BLOCK.value)
    step = max(4, min(next_power_of_2(blocks), widest))
    while step > 16 and blocks < busy * round_up(blocks, step):
        step //= 2
    return block_tiling(step, threads)


def quantizer_tiling(width: int, format: Format) -> dict[str, Any]:
    """`row_tiling` for a kernel that only quantizes. Long rows take more threads, or too many wait in the cache."""
    long = width > 3072
    if format.four_over_six:
        return row_tiling(width, widest=64 if long else 32, busy=0.8, threads=WARP)
    return row_tiling(width, widest=128 if long else 64)


@triton.jit
def locate_blocks(
    tiles: tl.tensor, matrix_rows: tl.tensor, ROWS: tl.constexpr, BLOCKS: tl.constexpr, UNIT: tl.constexpr = TILE
) -> tl.tuple:
    """Return what `locate_rows` gives for each thread of this program, and the thread's first block in its row."""
    thread = tl.arange(0, ROWS * BLOCKS)
    group, any_live, rows = locate_rows(tiles, matrix_rows, tl.program_id(0), thread // BLOCKS, ROWS, UNIT)
    return group, any_live, rows, thread % BLOCKS


@triton.jit
def _load_values(start: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, LAST_USE: tl.constexpr) -> tl.tensor:
    if SIZE * start.dtype.element_ty.primitive_bitwidth > 128:
        first = _load_values(start, mask, SIZE // 2, LAST_USE)
        values = side_by_side(first, _load_values(start + SIZE // 2, mask, SIZE // 2, LAST_USE))
    else:
        at = start[:, None] + tl.arange(0, SIZE)[None, :]
        values = tl.load(at, mask[:, None], 0.0, eviction_policy="evict_first" if LAST_USE else "").to(tl.float32)
    return values


@triton.jit
def load_blocks(x: tl.tensor, index: tl.tensor, mask: tl.tensor, LAST_USE: tl.constexpr = False) -> tl.tensor:
    """Load the blocks of x at `index` [T] as float32 [T, 16], with zeros where `mask` is false.

    After their LAST_USE, the caches drop them before anything else.
    """
    return _load_values(x + index * BLOCK, mask, BLOCK, LAST_USE)


@triton.jit
def store_blocks(out: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(out + index[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], values, mask[:, None])


@triton.jit
def amax_by_halves(x: tl.tensor) -> tl.tensor:
    """The amax of each row of x [T, 16], in a fixed order: only then does Triton merge its copies for each store."""
    x = tl.abs(x)
    for _ in tl.static_range(4):
        first, second = halves(x)
        x = larger(first, second)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def largest_along(x: tl.tensor, AXIS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """For each thread, the largest x [T] in its row (AXIS 1) or in its column of blocks (AXIS 0)."""
    grid = tl.reshape(x, (ROWS, x.shape[0] // ROWS))
    return tl.reshape(tl.broadcast_to(tl.reduce(grid, AXIS, larger, keep_dims=True), grid.shape), x.shape)


@triton.jit
def row_sums(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """For each thread, the sum of x [T] over its row."""
    grid = tl.reshape(x, (ROWS, x.shape[0] // ROWS))
    return tl.reshape(tl.broadcast_to(tl.sum(grid, 1, keep_dims=True), grid.shape), x.shape)
