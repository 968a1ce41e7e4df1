"""Kernel of stack.py, which reads the weights from memory once although it needs each matrix's amax first.

Program p takes the amax of chunk p and quantizes chunk p − LAG. LAG is a matrix and a little more, so that chunk's amax
is usually complete by then, and if the matrix is small the chunk is still in the L2 cache. GPUs start programs in the
order of their numbers, but do not promise it. So a program that has waited in vain finds the matrix's amax by itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.blocks_device import amax_by_halves, load_blocks
from moedist.quant.formats.arithmetic_device import BLOCK, four_over_six, outer_scales
from moedist.quant.formats.floats_device import amax, as_float, as_int
from moedist.quant.outputs import Outputs, Quantized
from moedist.quant.outputs_device import Sink, quantize_into, sink
from moedist.quant.search_device import search_into
from moedist.quant.stack import empty_stack
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

CHUNK_BYTES = 32768  # smaller chunks are slower, since programs take turns at a matrix's counters, about 10 ns each
WARPS = 8
SLACK_CHUNKS = 128  # about as many as the GPU reads while one program reports its amax
PATIENCE = 2**14  # how often a program reads a matrix's counter before it gives up: about 10 ms on an H100


@triton.jit
def _locate(
    chunk: tl.tensor, G: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """A chunk's matrix, its first COUNT blocks within that matrix, and which of them exist."""
    CHUNKS: tl.constexpr = (SIZE + BLOCKS - 1) // BLOCKS
    matrix, block = chunk // CHUNKS, chunk % CHUNKS * BLOCKS + tl.arange(0, COUNT)
    block = tl.max_contiguous(block, 1)  # or the scales are stored in pairs, and so computed by other threads again
    return matrix.to(tl.int64), block, (chunk >= 0) & (matrix < G) & (block < SIZE)


@triton.jit
def _amax_bits(values: tl.tensor) -> tl.tensor:
    """Magnitudes compare as their bits do, with NaN the largest, so an integer maximum finds the amax."""
    return as_int(amax(values, 0)) & 0x7FFFFFFF


@triton.jit
def _whole_amax_bits(x: tl.tensor, VALUES: tl.constexpr) -> tl.tensor:
    """The same for a whole matrix. It takes few registers, and is slow."""
    peaks = tl.zeros((256,), tl.int32)
    for step in range((VALUES + 255) // 256):
        at = tl.cast(step, tl.int64) * 256 + tl.arange(0, 256)
        peaks = tl.maximum(peaks, as_int(tl.load(x + at, at < VALUES, other=0).to(tl.float32)) & 0x7FFFFFFF)
    return tl.max(peaks)


@kernel()
def quantize_stack_kernel(
    x: tl.tensor, out: Sink, outer_decode: tl.tensor, progress: tl.tensor,
    G: tl.constexpr, SIZE: tl.constexpr, LAG: tl.constexpr, BLOCKS: tl.constexpr, STEP: tl.constexpr,
    PATIENCE: tl.constexpr,
) -> None:  # fmt: skip
    """A matrix has SIZE blocks. `progress` [2, G] starts at zero, and holds each matrix's chunks seen and amax bits.

    A chunk is quantized STEP blocks at a time.
    """
    VALUES: tl.constexpr = SIZE * BLOCK
    CHUNKS: tl.constexpr = (SIZE + BLOCKS - 1) // BLOCKS
    chunk, seen, peaks = tl.program_id(0), progress, progress + G
    next_matrix, next_block, next_mask = _locate(chunk, G, SIZE, BLOCKS, BLOCKS)
    matrix, block, mask = _locate(chunk - LAG, G, SIZE, BLOCKS, STEP)
    upcoming = load_blocks(x, next_matrix * SIZE + next_block, next_mask)
    if not four_over_six(out.format):
        values = load_blocks(x, matrix * SIZE + block, mask)
    peak = 0
    if chunk >= LAG:
        readings = 0
        while (tl.atomic_add(seen + matrix, 0, sem="acquire") < CHUNKS) & (readings < PATIENCE):
            readings += 1
        peak = tl.load(peaks + matrix, readings < PATIENCE, other=-1, volatile=True)
    if next_matrix < G:
        tl.atomic_max(peaks + next_matrix, _amax_bits(amax_by_halves(upcoming)), sem="relaxed")
        tl.atomic_add(seen + next_matrix, 1, sem="release")
    if chunk >= LAG:
        if peak < 0:
            peak = _whole_amax_bits(x + matrix * VALUES, VALUES)
        outer = outer_scales(as_float(peak), out.format)
        tl.store(outer_decode + matrix, outer[1], (chunk - LAG) % CHUNKS == 0)
        if four_over_six(out.format):
            search_into(out, (matrix, matrix, True), block, x, outer, SIZE, BLOCKS, STEP)
        else:
            quantize_into(out, (matrix,), block, mask, values, amax_by_halves(values), outer, None, SIZE)


@kernel()
def clear_kernel(progress: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """torch's own fill takes the host three times as long to launch."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(progress + at, 0, at < SIZE)


def quantize_stack(x: Tensor, outputs: Outputs) -> Quantized:
    count, size = x.shape[0], x.shape[1] * x.shape[2] // BLOCK.value
    out = empty_stack(x, outputs)
    blocks = CHUNK_BYTES // (BLOCK.value * x.itemsize)
    chunks = cdiv(size, blocks)
    lag = min(chunks + SLACK_CHUNKS, count * chunks)
    progress = x.new_empty(2, count, dtype=torch.int32)
    clear_kernel[(cdiv(2 * count, 1024),)](progress, 2 * count, 1024)
    searches = outputs.format.four_over_six
    step = 32 * WARPS if searches else blocks  # it has registers for one block a thread
    limit = {"maxnreg": 80} if searches and not torch.version.hip else {}  # so that three programs fit a multiprocessor
    quantize_stack_kernel[(count * chunks + lag,)](
        x, sink(out), out.outer_scale, progress, count, size, lag, blocks,
        step, PATIENCE, num_warps=WARPS, enable_fp_fusion=False, **limit,
    )  # fmt: skip
    return out
