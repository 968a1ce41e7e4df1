"""Kernels of gemm.py: a GEMM on 16-bit tensor cores that keeps float32's accuracy.

A float32 value is exactly the sum of three bf16 pieces, and an fp16 value of two. Tensor cores multiply pieces exactly.
Piece i is about 2^(−8i) of its value, so the product of pieces i and j is below float32's rounding once i + j > 2. That
leaves 6 products for float32 with float32, 5 with fp16 and 3 with bf16. Operands of one 16-bit dtype need only one.

cuBLAS is a few microseconds faster with those, but `torch.mm` takes the host 60 more. For the same reason operands are
read through pointers, and not by TMA.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.formats.floats_device import FLT_MAX, as_float, as_int
from moedist.router.gate.gemm import Product, empty_product
from moedist.runtime import gpu
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

MAX_PARTS = 32
SUM_BLOCK = 512


class Tile(NamedTuple):
    """One program's block of the result, m × n, and the length k of one step along the sum.

    m lies along the operand with more pieces. The wgrad's sum is cut into as many parts as give each multiprocessor
    `programs` programs.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    programs: int = 0


# For each product, the tiles with none, one and both of the operands in pieces.
TILES = {
    "logits": (Tile(64, 64, 128, 4, 3), Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 3)),
    "dgrad": (Tile(64, 128, 64, 4, 2), Tile(64, 64, 64, 4, 2), Tile(64, 64, 32, 4, 3)),
    "wgrad": (Tile(128, 64, 64, 8, 4, 2), Tile(64, 64, 64, 4, 3, 2), Tile(64, 64, 64, 4, 3, 2)),
}


@triton.jit
def _split(x: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """The pieces of x, largest first. The first is truncated, since rounding could make a finite value infinite."""
    wide = x.to(tl.float32)
    first = as_float(as_int(wide) & -0x10000)
    rest = wide - first
    second = as_float(as_int(rest) + 0x8000 & -0x10000)  # rounded in bits: a cast and back takes a slow instruction
    return x if PIECES == 1 else first.to(tl.bfloat16), second.to(tl.bfloat16), (rest - second).to(tl.bfloat16)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, A_PIECES: tl.constexpr, B_PIECES: tl.constexpr) -> tl.tensor:
    left, right = _split(a, A_PIECES), _split(b, B_PIECES)
    small = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for i in tl.static_range(A_PIECES):
        for j in tl.static_range(B_PIECES):
            if i + j == 1 or i + j == 2:
                small = tl.dot(left[i], right[j], small)
    if A_PIECES > 1:  # an infinite value makes these products NaN, and the leading one has the answer
        small = tl.where(tl.abs(small) <= FLT_MAX, small, 0.0)
    return tl.dot(left[0], right[0], small)


@kernel("tokens")
def gate_gemm_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_strides: tl.tuple, b_strides: tl.tuple, tokens: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A_PIECES: tl.constexpr, B_PIECES: tl.constexpr,
    TRANSPOSED: tl.constexpr, PARTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """The one of M, N and K that is None is `tokens`. out is [PARTS, M, N], or [PARTS, N, M] if TRANSPOSED."""
    rows, columns, length = tokens if M is None else M, tokens if N is None else N, tokens if K is None else K
    # Neighbouring programs take the same tokens, so that these are read from memory once.
    tile, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if N is None:
        m, n = tile % ((M + BM - 1) // BM), tile // ((M + BM - 1) // BM)
    else:
        m, n = tile // ((N + BN - 1) // BN), tile % ((N + BN - 1) // BN)
    row, column = (m * BM + tl.arange(0, BM))[:, None], (n * BN + tl.arange(0, BN))[None, :]
    steps = (length + PARTS * BK - 1) // (PARTS * BK)
    start, k = part * steps * BK if PARTS > 1 else 0, tl.arange(0, BK).to(tl.int64)
    a += row * a_strides[0] + (start + k)[None, :] * a_strides[1]
    b += (start + k)[:, None] * b_strides[0] + column * b_strides[1]

    total = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        inside = tl.arange(0, BK) < tl.minimum(length - start - step * BK, BK).to(tl.int32)
        offset = tl.cast(step, tl.int64) * BK
        left = tl.load(a + offset * a_strides[1], (row < rows) & inside[None, :], other=0)
        right = tl.load(b + offset * b_strides[0], inside[:, None] & (column < columns), other=0)
        # Tensor cores truncate their running sum, which drifts once it is long. So each step starts from zero and is
        # added outside them, by an fma, since Triton would move a plain addition back into the dot.
        if A_PIECES > 1 or out.dtype.element_ty == tl.float32:
            total = tl.fma(_product(left, right, A_PIECES, B_PIECES), 1.0, total)
        else:  # a 16-bit result does not show the drift
            total = tl.dot(left, right, total)

    place = column * rows + row if TRANSPOSED else row * columns + column
    tl.store(out + part * rows * columns + place, total.to(out.dtype.element_ty), (row < rows) & (column < columns))


@kernel()
def sum_parts_kernel(
    parts: tl.tensor, out: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * SIZE + index, index < SIZE)
    tl.store(out + index, total.to(out.dtype.element_ty), index < SIZE)


def _pieces(x: Tensor, other: Tensor) -> int:
    if x.dtype == torch.float16:
        return 1 if other.dtype == torch.float16 else 2
    return 1 if x.dtype == torch.bfloat16 else 3


def _choose_tile(product: Product, sizes: list[int | None], a: Tensor, b: Tensor) -> Tile:
    """The tile from the table, cut down to the sizes that are fixed and to the GPU. Hopper's MMA takes 64 rows."""
    target, split = gpu.describe(a.device), (_pieces(a, b) > 1) + (_pieces(b, a) > 1)
    tile = TILES[product][split]
    m, n, k = (
        most if size is None else min(most, max(least, next_power_of_2(size)))
        for size, most, least in zip(sizes, tile[:3], (64, 16, 16), strict=True)
    )
    if split and target.capability[0] in (8, 12):  # these hold the pieces of both operands in registers
        k = min(k, 64 >> split)
    room = target.shared_bytes - 2 * k * (m * _pieces(a, b) + n * _pieces(b, a))
    stages = min(tile.stages, max(2, room // (k * (m * a.itemsize + n * b.itemsize))))
    return Tile(m, n, k, max(4, tile.warps * m // tile.m), stages, tile.programs)


def gate_gemm(a: Tensor, b: Tensor, dtype: torch.dtype, product: Product) -> Tensor:
    out = empty_product(a, b, dtype, product)
    axis = 2 if product == "wgrad" else 0
    sizes = [a.shape[0], b.shape[1], a.shape[1]]
    tokens, fixed = sizes[axis], [None if each == axis else int(size) for each, size in enumerate(sizes)]
    # Hopper reads only the left operand from registers. Pieces of the right one go back through shared memory.
    transposed = _pieces(b, a) > _pieces(a, b)
    if transposed:
        a, b, fixed = b.T, a.T, [fixed[1], fixed[0], fixed[2]]
    pieces, tile = (_pieces(a, b), _pieces(b, a)), _choose_tile(product, fixed, a, b)
    tiles, parts = cdiv(fixed[0] or a.shape[0], tile.m) * cdiv(fixed[1] or b.shape[1], tile.n), 1
    if product == "wgrad":
        parts = max(1, min(MAX_PARTS, tile.programs * gpu.describe(a.device).multiprocessors // tiles))
    sums = out if parts == 1 else out.new_empty(parts, *out.shape, dtype=torch.float32)
    gate_gemm_kernel[tiles, parts](
        a, b, sums, a.stride(), b.stride(), tokens, *fixed, *pieces, transposed, parts, tile.m, tile.n, tile.k,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if parts > 1:
        sum_parts_kernel[(cdiv(out.numel(), SUM_BLOCK),)](sums, out, parts, out.numel(), SUM_BLOCK)
    return out
