"""The yardstick for the grouped GEMMs: a textbook kernel for equal groups of whole tiles, with no masks or scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SIDE = 128  # of a tile


@triton.jit
def plain_gemm_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, steps: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
    A_GROUP: tl.constexpr, A_CHUNK: tl.constexpr, A_ROW: tl.constexpr, A_SUM: tl.constexpr,
    B_GROUP: tl.constexpr, B_CHUNK: tl.constexpr, B_ROW: tl.constexpr, B_SUM: tl.constexpr,
    SIDE: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    group, k = tl.program_id(2).to(tl.int64), tl.arange(0, BK)
    row = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[:, None]
    column = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[None, :]
    a += group * A_GROUP + (row * A_ROW + k[None, :] * A_SUM)
    b += group * B_GROUP + (column * B_ROW + k[:, None] * B_SUM)
    acc = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        chunk, within = (0, step * BK) if CHUNKS == 1 else (step // (CHUNK // BK), step % (CHUNK // BK) * BK)
        left, right = tl.load(a + (chunk * A_CHUNK + within * A_SUM)), tl.load(b + (chunk * B_CHUNK + within * B_SUM))
        acc = tl.dot(left, right, acc)
    tl.store(out + group * (M * N) + (row * N + column), acc)


def plain_gemm(a: Tensor, b: Tensor) -> Tensor:
    """out[g] = Σ a[g, c] · b[g, c]ᵀ over the chunks c of a [G, C, M, K] and b [G, C, N, K], as bf16 [G, M, N].

    The operands may have any strides. M, N and K are multiples of 128.
    """
    (groups, chunks, m, k), n = a.shape, b.shape[2]
    out = a.new_empty(groups, m, n, dtype=torch.bfloat16)
    step = 128 // a.itemsize
    plain_gemm_kernel[n // SIDE, m // SIDE, groups](
        a, b, out, chunks * k // step, m, n, chunks, k, *a.stride(), *b.stride(), SIDE, step, num_warps=4, num_stages=3
    )
    return out
