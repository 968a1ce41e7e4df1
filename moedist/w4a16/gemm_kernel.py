"""Launchers of gemm.py. The kernels are in csrc/."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.runtime.kernels import driver
from moedist.runtime.kernels.nvrtc import Program
from moedist.runtime.replay.recording import is_aligned
from moedist.runtime.sizes import cdiv, round_up
from moedist.w4a16.gemm import MAX_ROUTED_TOKENS
from moedist.w4a16.shapes import Shape, dense_shape, routed_shape
from moedist.w4a16.tiled import TILE_ROWS, Tiled

PIECE = 8  # the values that a thread reads or writes at once
EXPAND_TILES, EXPAND_THREADS = 4, 256


@functools.cache
def program(name: str, dtype: torch.dtype, shape: Shape | None = None, **macros: int) -> Program:
    sizes = {field.upper(): size for field, size in shape._asdict().items()} if shape else {}
    return Program(name, (("DTYPE", str(dtype).replace("torch.", "Dtype::")), *sizes.items(), *macros.items()))


def _halves(outer_scale: Tensor | None) -> dict[str, int]:
    """The macro for matrices with an outer scale for each half of their rows."""
    return {} if outer_scale is None or outer_scale.ndim == 1 else {"OUTER_SCALES": 2}


def _in_pieces(x: Tensor) -> Tensor:
    """Return x with its rows padded to whole pieces and aligned to 16 bytes."""
    x = (F.pad(x, (0, -x.shape[1] % PIECE)) if x.shape[1] % PIECE else x).contiguous()
    return x if is_aligned(x) else x.clone()


def _like(x: Tensor, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.to(x.dtype).contiguous()


def _cut(padded: Tensor, width: int) -> Tensor:
    return padded if padded.shape[-1] == width else padded[..., :width].clone(memory_format=torch.contiguous_format)


def dense_gemm(x: Tensor, w: Tiled, bias: Tensor | None) -> Tensor:
    x, tokens = _in_pieces(x), x.shape[0]
    y = x.new_empty(tokens, round_up(w.rows, TILE_ROWS))
    if tokens:
        shape = dense_shape(tokens, w.rows, x.shape[1], driver.supported_gpu(x.device))
        grid = cdiv(w.rows, shape.rows), cdiv(tokens, shape.tokens) * shape.sum_blocks
        args = x, w.tiles, w.outer_scale, _like(x, bias), y, tokens, w.rows, x.shape[1]
        kernel = program("dense", x.dtype, shape, **_halves(w.outer_scale))
        driver.launch(kernel, grid, shape.threads, shape.shared_bytes, *args)
    return _cut(y, w.rows)


def routed_gemm(x: Tensor, w: Tiled, bias: Tensor | None, bitmap: Tensor, top_k: int, factors: Tensor | None) -> Tensor:
    x, tokens, experts = _in_pieces(x), bitmap.shape[0], len(w.tiles)
    assert tokens <= MAX_ROUTED_TOKENS
    y = x.new_empty(tokens * top_k, round_up(w.rows, TILE_ROWS))
    if tokens:
        shape = routed_shape(tokens, top_k, experts, w.rows, driver.supported_gpu(x.device))
        kernel = program(
            "experts", x.dtype, shape, EXPERTS=experts, MAX_TOKENS=MAX_ROUTED_TOKENS, **_halves(w.outer_scale)
        )
        grid = cdiv(w.rows, shape.rows), min(experts, tokens * top_k)
        routing = bitmap.contiguous(), None if factors is None else factors.contiguous(), tokens, top_k
        args = x, w.tiles, w.outer_scale, _like(x, bias), y, *routing, w.rows, x.shape[1]
        driver.launch(kernel, grid, shape.threads, shape.shared_bytes, *args)
    return _cut(y, w.rows)


def expand(tiles: Tensor, outer_scale: Tensor | None, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    driver.supported_gpu(tiles.device)  # raises on an unsupported GPU
    matrices, row_tiles, sum_tiles, _ = tiles.shape
    out = tiles.new_empty(matrices, rows, round_up(columns, PIECE), dtype=dtype)
    grid, args = (matrices * row_tiles, cdiv(sum_tiles, EXPAND_TILES)), (tiles, outer_scale, out, rows, out.shape[2])
    kernel = program("expand", dtype, None, TILES=EXPAND_TILES, **_halves(outer_scale))
    driver.launch(kernel, grid, EXPAND_THREADS, 0, *args)
    return _cut(out, columns)
