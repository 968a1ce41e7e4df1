"""Device code that the grouped GEMMs share: the order of tiles, their scales, and long FP8 sums."""

import triton
import triton.language as tl

from moedist.gemm.low_rank_device import Term, add_term
from moedist.quant.formats.floats_device import as_float, as_int

BAND = tl.constexpr(8)  # rows of tiles that are worked on together
# FP8 tensor cores truncate their running sum, which drifts once it is long. It is moved out after this many steps.
PROMOTE_STEPS = tl.constexpr(16)


@triton.jit
def banded(work: tl.tensor, tiles_m: tl.tensor, TILES_N: tl.constexpr) -> tl.tuple:
    """Map a work index to a tile. Neighbours walk down a band of tile rows, to share operands in the L2 cache."""
    top = work // (BAND * TILES_N) * BAND
    height = tl.minimum(tiles_m - top, BAND)
    within = work % (BAND * TILES_N)
    return top + within % height, within // height


@triton.jit
def scaled(
    acc: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, factor: tl.tensor, bias: tl.tensor, term: Term,
    group: tl.tensor, start: tl.tensor, end: tl.tensor, first_column: tl.tensor,
    GAIN: tl.constexpr, B_SCALE_PER_ROW: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply the scales, the bias, the row factors and a low-rank term to a tile of an M-grouped GEMM."""
    BM: tl.constexpr = acc.shape[0]
    row, column = start + tl.arange(0, BM), first_column + tl.arange(0, acc.shape[1])
    scale = tl.full((BM,), GAIN, tl.float32)
    if a_scale is not None:
        scale *= tl.load(a_scale + row, row < end, other=0)
    if B_SCALE_PER_ROW:
        acc *= tl.load(b_scale + group * N + column, column < N, other=0)[None, :]
    elif b_scale is not None:
        scale *= tl.load(b_scale + group)
    if bias is not None:
        acc = acc * scale[:, None] + tl.load(bias + group * N + column, column < N, other=0)[None, :]
        scale = tl.full((BM,), 1, tl.float32)
    factors = tl.full((BM,), 1, tl.float32)
    if factor is not None:
        factors = tl.load(factor + row, row < end, other=0)
    acc *= (scale * factors)[:, None]
    if term is not None:  # last, so that a term of zero changes no bit
        acc = add_term(acc, term, factors[:, None], group, row[:, None], (row < end)[:, None], column[None, :], N)
    return acc


@triton.jit
def scale_of_group(
    a_scale: tl.tensor, b_scale: tl.tensor, factor: tl.tensor, group: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """The factor of one group's sum in a K-grouped GEMM."""
    scale = factor
    if a_scale is not None:
        scale *= tl.load(a_scale + group, size > 0, other=0)  # an empty group's scale may be NaN
    if b_scale is not None:
        scale *= tl.load(b_scale + group, size > 0, other=0)
    return scale


@triton.jit
def promote(total: tl.tensor) -> tl.tuple:
    """Split `total` exactly into a small remainder and its leading 16 bits, the `bulk`.

    `bulk` packs two columns to an int32, because a second float32 tile would not fit in the registers.
    """
    even, odd = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
    even_bits, odd_bits = as_int(even) & -0x10000, as_int(odd) & -0x10000
    remainder = tl.reshape(tl.join(even - as_float(even_bits), odd - as_float(odd_bits)), total.shape)
    return remainder, even_bits >> 16 & 0xFFFF | odd_bits


@triton.jit
def promoted_total(acc: tl.tensor, bulk: tl.tensor) -> tl.tensor:
    """Undo `promote`. acc is read first: Triton waits for it there, and a `bulk` unpacked before that wait spills."""
    even, odd = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even + as_float(bulk << 16), odd + as_float(bulk & -0x10000)), acc.shape)
