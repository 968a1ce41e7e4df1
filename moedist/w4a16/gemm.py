"""GEMMs of a few unquantized tokens with tiled NVFP4 weights, whose cost is reading the weights once.

Sums are in float32. The outer (global) scale, the bias and any factor are applied before the one rounding to x's dtype.
The kernels take bf16 and fp16.
"""

import torch
from torch import Tensor

from moedist.quant.formats import NVFP4, arithmetic
from moedist.router.maps import bitmap_to_indices
from moedist.runtime.kernels import with_kernel
from moedist.w4a16.tiled import Tiled

MAX_ROUTED_TOKENS = 1024  # a thread block of `routed_gemm` keeps one bit for each token


def _values(w: Tiled, matrix: int) -> Tensor:
    """Decode one matrix to float32 [N, K], without its outer scale."""
    codes, scales = w._replace(tiles=w.tiles[matrix, None]).plain()
    return arithmetic.decode(codes[0], scales[0], NVFP4, None, 1.0)[:, : w.columns]


def _row_scales(w: Tiled, matrix: int) -> Tensor:
    return w._replace(outer_scale=w.outer_scale[matrix, None]).row_scales()[0]


def _product(x: Tensor, w: Tiled, matrix: int, bias: Tensor | None) -> Tensor:
    y = x.float() @ _values(w, matrix).T * _row_scales(w, matrix)
    return y if bias is None else y + bias.view(-1, w.rows)[matrix].to(x.dtype)


@with_kernel()
def dense_gemm(x: Tensor, w: Tiled, bias: Tensor | None) -> Tensor:
    """Compute x · Wᵀ + bias as [M, N], where x is [M, K] and w holds one matrix."""
    return _product(x, w, 0, bias).to(x.dtype)


@with_kernel()
def routed_gemm(x: Tensor, w: Tiled, bias: Tensor | None, bitmap: Tensor, top_k: int, factors: Tensor | None) -> Tensor:
    """Compute [T · k, N]: a row for each token and slot of a `Routing`, with that expert's matrix and bias [E, N].

    The rows of empty slots are undefined. Without `factors`, x is the tokens [T, K]. With float32 `factors` [T, k], x
    has a row for each slot too, and each result is multiplied by its factor.
    """
    experts = bitmap_to_indices(bitmap, top_k).flatten()
    y = x.new_zeros(len(experts), w.rows)
    for expert in experts[experts >= 0].unique().tolist():
        (pairs,) = (experts == expert).nonzero(as_tuple=True)
        product = _product(x[pairs // top_k if factors is None else pairs], w, expert, bias)
        y[pairs] = (product if factors is None else product * factors.flatten()[pairs, None]).to(x.dtype)
    return y


@with_kernel()
def expand(tiles: Tensor, outer_scale: Tensor | None, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Decode the fields of a `Tiled` to values [G, N, K]. Without the outer scale they are exact in every dtype."""
    out = tiles.new_empty(len(tiles), rows, columns, dtype=dtype)
    w = Tiled(tiles, tiles.new_ones(len(tiles)) if outer_scale is None else outer_scale, rows, columns)
    for matrix in range(len(tiles)):
        out[matrix] = _values(w, matrix) * _row_scales(w, matrix)[:, None]
    return out
