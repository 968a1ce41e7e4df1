"""Device code that adds a low-rank term to a tile, in a GEMM's epilogue or in a kernel of its own."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.quant.outputs_device import constant

STEP = tl.constexpr(16)  # how much of the rank a step sums over, which is the least that tensor cores take
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Term(NamedTuple):
    """`shrunk` [M, rank] and `b` [G, N, rank] as a kernel argument.

    The others are constants: the rank, b's last two strides, and the dtype to which both are rounded.
    """

    shrunk: Any
    b: Any
    rank: Any
    row_stride: Any
    rank_stride: Any
    dtype: Any


def dense(matrices: Tensor) -> tuple[Tensor, int, int]:
    """A stack that is contiguous as it is or transposed, with the strides of its matrices."""
    rows, columns = map(int, matrices.shape[1:])
    return (matrices, 1, rows) if matrices.mT.is_contiguous() else (matrices.contiguous(), columns, 1)


def term_argument(shrunk: Tensor, b: Tensor, dtype: torch.dtype) -> Term:
    b, *strides = dense(b)
    return Term(shrunk, b, *map(constant, (int(b.shape[2]), *strides, DTYPES[dtype])))


@triton.jit
def add_term(
    acc: tl.tensor, term: Term, factors: tl.tensor, group: tl.tensor, row: tl.tensor, live: tl.tensor,
    column: tl.tensor, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """acc plus `factors` times the term of these rows [BM, 1], of which `live` ones exist, and columns [1, BN].

    The loop is unrolled, so that Triton does not pipeline it, which would take shared memory from the GEMM's stages.
    """
    shrunk = term.shrunk + row.to(tl.int64) * term.rank
    b = term.b + group.to(tl.int64) * (N * term.rank) + column * term.row_stride
    for start in tl.static_range(0, term.rank, STEP):
        rank = start + tl.arange(0, STEP)
        left = tl.load(shrunk + rank[None, :], live & (rank < term.rank)[None, :], other=0.0)
        right = tl.load(b + rank[:, None] * term.rank_stride, (rank < term.rank)[:, None] & (column < N), other=0.0)
        acc = tl.dot((left * factors).to(term.dtype), right.to(term.dtype), acc, input_precision="ieee")
    return acc
