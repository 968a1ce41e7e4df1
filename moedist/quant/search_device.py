"""Device code that quantizes a run of blocks with four-over-six, in steps that do not wait for each other.

A vote on doubtful blocks at each step would hold a program's warps together. Here every step stores its quick result,
and one vote at the end says which steps to do again as the reference does.
"""

import triton
import triton.language as tl

from moedist.quant.blocks_device import amax_by_halves, load_blocks
from moedist.quant.formats.four_over_six_device import as_the_reference, encoded, quickly
from moedist.quant.outputs_device import Sink, store_encoded


@triton.jit
def _step(
    out: Sink, rows: tl.tuple, block: tl.tensor, x: tl.tensor, outer: tl.tuple,
    WIDTH: tl.constexpr, WHOLE: tl.constexpr, QUICK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Quantize one block for each thread, and return which are certain."""
    mask = rows[2] & (tl.full(block.shape, 1, tl.int1) if WHOLE else block < WIDTH)
    values = load_blocks(x, rows[0] * WIDTH + block, mask, LAST_USE=True)
    block_amax, certain = amax_by_halves(values), True
    if QUICK:
        scales, rounded, certain = quickly(values, block_amax, outer)
    else:
        scales, rounded = as_the_reference(values, block_amax, outer, False)
    store_encoded(out, rows, block, mask, encoded(values, block_amax, scales, rounded), WIDTH)
    return certain


@triton.jit
def search_into(
    out: Sink, rows: tl.tuple, first: tl.tensor, x: tl.tensor, outer: tl.tuple,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize COUNT blocks of the rows that x points to, STEP at a time, beginning with the blocks `first`."""
    STEPS: tl.constexpr = (COUNT + STEP - 1) // STEP
    WHOLE: tl.constexpr = WIDTH % COUNT == 0 and COUNT % STEP == 0  # no step runs past a row's end
    doubts = tl.zeros(first.shape, tl.int32)  # a bit for each step; on very long rows, every 16th step shares one
    for step in range(STEPS):
        certain = _step(out, rows, first + step * STEP, x, outer, WIDTH, WHOLE, True)
        doubts |= tl.where(certain, 0, 1 << step % 16)
    again = tl.reduce_or(doubts, 0)
    if again != 0:
        for step in range(STEPS):
            if again >> step % 16 & 1:
                _step(out, rows, first + step * STEP, x, outer, WIDTH, WHOLE, False)
