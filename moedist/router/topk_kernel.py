"""Kernels of topk.py. A program holds whole rows of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.config import RouterConfig
from moedist.launch import kernel
from moedist.router.bits_device import load_bits, store_bits
from moedist.sizes import cdiv, next_power_of_2

# Keys below that of −inf: an expert that is out of the running can never win a tie.
OUT = tl.constexpr(-(2**31) + 1)
TAKEN = tl.constexpr(-(2**31) + 2)


@triton.jit
def _keys(scores: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """int32 keys in the order of the scores, with NaN on top and the two zeros equal."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    keys = tl.where(magnitude > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -magnitude, magnitude))
    return tl.where(allowed, keys, OUT)


@triton.jit
def _best(keys: tl.tensor) -> tl.tensor:
    """The lowest column [R, 1] that holds each row's largest key."""
    column = tl.arange(0, keys.shape[1])[None, :]
    return tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), column, keys.shape[1]), 1, keep_dims=True)


@triton.jit
def _choose(scores: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    keys = _keys(scores, allowed)
    for _ in range(COUNT):
        keys = tl.where(tl.arange(0, keys.shape[1])[None, :] == _best(keys), TAKEN, keys)
    return keys == TAKEN


@triton.jit
def _softmax(logits: tl.tensor, over: tl.tensor) -> tl.tensor:
    logits = tl.where(over, logits, -float("inf"))
    e = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return tl.where(over, e / tl.sum(e, 1, keep_dims=True), 0.0)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, GROUP_TOPK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Mark the experts of the GROUP_TOPK groups whose WIDTH best scores have the largest sums."""
    column = tl.arange(0, scores.shape[1])[None, :]
    group = column // (E // GROUPS)
    totals = tl.zeros_like(scores)  # column g holds group g's score
    for g in range(GROUPS):
        total = tl.sum(tl.where(_choose(scores, group == g, WIDTH), scores, 0.0), 1, keep_dims=True)
        totals = tl.where(column == g, total, totals)
    keys = _keys(totals, column < GROUPS)
    allowed = tl.zeros(scores.shape, tl.int1)
    for _ in range(GROUP_TOPK):
        winner = _best(keys)
        allowed |= group == winner
        keys = tl.where(column == winner, TAKEN, keys)
    return allowed


@kernel("tokens")
def top_k_forward_kernel(
    logits: tl.tensor, bitmap: tl.tensor, weights: tl.tensor, tokens: tl.tensor, factor: tl.tensor,
    K: tl.constexpr, PRE_SOFTMAX: tl.constexpr, GROUPS: tl.constexpr, GROUP_TOPK: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.arange(0, COLUMNS)[None, :]
    live, real = row < tokens, expert < E
    x = tl.load(logits + row[:, None] * E + expert, live[:, None] & real, other=0).to(tl.float32)
    allowed = real
    if GROUPS is not None:
        allowed = _in_best_groups(_softmax(x, real) if PRE_SOFTMAX else x, E, GROUPS, GROUP_TOPK, K // GROUP_TOPK)
    chosen = _choose(x, allowed, K)
    p = _softmax(x, real if PRE_SOFTMAX else chosen)
    bits = chosen.to(tl.int32)
    store_bits(bitmap + row * ((E + 7) // 8), bits, live, E)
    tl.store(weights + row[:, None] * K + tl.cumsum(bits, 1) - 1, p * factor, live[:, None] & chosen)


@kernel("tokens")
def top_k_backward_kernel(
    logits: tl.tensor, bitmap: tl.tensor, d_weights: tl.tensor, d_logits: tl.tensor, tokens: tl.tensor,
    factor: tl.tensor, K: tl.constexpr, PRE_SOFTMAX: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.arange(0, COLUMNS)
    real = expert[None, :] < E
    live = (row < tokens)[:, None] & real
    at = row[:, None] * E + expert[None, :]
    bits = load_bits(bitmap + row * ((E + 7) // 8), expert, live)
    p = _softmax(tl.load(logits + at, live, other=0).to(tl.float32), real if PRE_SOFTMAX else bits == 1)
    d_p = tl.load(d_weights + row[:, None] * K + tl.cumsum(bits, 1) - 1, bits == 1, other=0) * factor
    tl.store(d_logits + at, p * (d_p - tl.sum(p * d_p, 1, keep_dims=True)), live)


def _tiling(logits: Tensor) -> tuple[tuple[int], dict[str, int]]:
    tokens, experts = logits.shape
    columns = max(8, next_power_of_2(experts))
    rows = max(1, 1024 // columns)
    return (cdiv(tokens, rows),), {"E": experts, "ROWS": rows, "COLUMNS": columns}


def top_k_forward(logits: Tensor, top_k: int, config: RouterConfig) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    bitmap = logits.new_empty(tokens, cdiv(experts, 8), dtype=torch.uint8)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    grid, tile = _tiling(logits)
    top_k_forward_kernel[grid](
        logits, bitmap, weights, tokens, float(config.scaling_factor),
        top_k, config.use_pre_softmax, config.num_groups, config.group_topk, **tile,
    )  # fmt: skip
    return bitmap, weights


def top_k_backward(logits: Tensor, bitmap: Tensor, d_weights: Tensor, config: RouterConfig) -> Tensor:
    d_logits = torch.empty_like(logits)
    grid, tile = _tiling(logits)
    top_k_backward_kernel[grid](
        logits, bitmap, d_weights, d_logits, len(logits), float(config.scaling_factor),
        d_weights.shape[1], config.use_pre_softmax, **tile,
    )  # fmt: skip
    return d_logits
