"""Kernels of topk.py. A program holds whole rows of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.config import RouterConfig
from moedist.router.choice_device import OUT, best_groups, choose, keys_of
from moedist.router.scores_device import score_and_slope, shares, shares_backward, softmax
from moedist.router.tile_device import (
    clear_slots,
    columns,
    contiguous,
    load_chosen,
    load_rows,
    load_slots,
    locate,
    row_sum,
    row_tiling,
    store_chosen,
    store_rows,
    store_slots,
    unmasked,
)
from moedist.router.topk import empty_choice, empty_weights
from moedist.runtime.kernels.launch import kernel


@triton.jit
def _scores(
    rows: tl.tensor, bias: tl.tensor, first: tl.tensor, end: tl.tensor, live: tl.tensor,
    FUNCTION: tl.constexpr, PRE_SOFTMAX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the logits, and the scores that rank the groups, and also the experts if there is a bias."""
    x = load_rows(rows, first, end, live)
    scores = x
    if PRE_SOFTMAX:
        scores = softmax(x, columns(first) < end)
    elif FUNCTION != "softmax":
        scores = score_and_slope(x, FUNCTION)[0]
    if bias is not None:
        scores += load_rows(bias + tl.zeros(live.shape, tl.int32), first, end, live)
    return x, scores


@kernel("tokens")
def top_k_forward_kernel(
    logits: tl.tensor, bias: tl.tensor, mask: tl.tensor, bitmap: tl.tensor, weights: tl.tensor, tokens: tl.tensor,
    factor: tl.tensor,
    FUNCTION: tl.constexpr, NORMALIZE: tl.constexpr, K: tl.constexpr, DENSE: tl.constexpr, PRE_SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr, WINNERS: tl.constexpr, WIDTH: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, live, first = locate(tokens, ROWS, BYTES)
    expert = columns(first)
    x, scores = _scores(logits + row * E, bias, first, E, live, FUNCTION, PRE_SOFTMAX)
    keys = keys_of(x if bias is None else scores)
    if bias is None and logits.dtype.element_ty.primitive_bitwidth == 16:
        keys -= expert  # 16-bit logits often tie, and their keys have spare low bits to break ties by index
    allowed = expert < E
    if GROUPS is not None:
        SIZE: tl.constexpr = E // GROUPS
        RUN: tl.constexpr = triton.next_power_of_2((SIZE + 7) // 8)
        if SIZE != 8 * RUN:  # read the row again, with each group padded
            byte = tl.arange(0, triton.next_power_of_2(GROUPS) * RUN)[None, None, :]
            start, end = byte // RUN * SIZE + byte % RUN * 8, tl.minimum((byte // RUN + 1) * SIZE, E)
            scores = _scores(logits + row * E, bias, start, end, live, FUNCTION, PRE_SOFTMAX)[1]
            allowed = columns(start) < end
        allowed = best_groups(scores, allowed, expert // SIZE, GROUPS, WINNERS, WIDTH)
    routed = unmasked(mask, row, live)
    chosen = choose(tl.where(allowed, keys, OUT), routed, K)
    if mask is not None:
        chosen &= routed
    store_chosen(bitmap, chosen, row, live, first, E)
    p = shares(x, chosen, expert < E, FUNCTION, NORMALIZE) * factor
    if DENSE:
        store_rows(weights + row * E, tl.where(chosen, p, 0.0), first, E, live)
    else:
        store_slots(weights + row * K, p, live & chosen, K)
        if mask is not None:
            clear_slots(weights + row * K, tl.where(routed, K, 0), live, K)


@kernel("tokens")
def weigh_kernel(
    logits: tl.tensor, bitmap: tl.tensor, weights: tl.tensor, tokens: tl.tensor, factor: tl.tensor,
    FUNCTION: tl.constexpr, NORMALIZE: tl.constexpr, K: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, live, first = locate(tokens, ROWS, BYTES)
    real = columns(first) < E
    chosen = real if bitmap is None else load_chosen(bitmap, row, live, first, E)
    p = shares(load_rows(logits + row * E, first, E, live), chosen, real, FUNCTION, NORMALIZE) * factor
    if bitmap is None:
        store_rows(weights + row * E, p, first, E, live)
    else:
        count = row_sum(chosen.to(tl.int32))
        store_slots(weights + row * K, tl.where(count > K, float("nan"), p), chosen, K)
        clear_slots(weights + row * K, count, live, K)


@kernel("tokens")
def weights_backward_kernel(
    logits: tl.tensor, bitmap: tl.tensor, d_weights: tl.tensor, mask: tl.tensor, addend: tl.tensor,
    d_logits: tl.tensor, tokens: tl.tensor, factor: tl.tensor,
    FUNCTION: tl.constexpr, NORMALIZE: tl.constexpr, K: tl.constexpr, DENSE: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, live, first = locate(tokens, ROWS, BYTES)
    real = columns(first) < E
    chosen = real if bitmap is None else load_chosen(bitmap, row, live, first, E)
    if DENSE:
        d_p = tl.where(chosen, load_rows(d_weights + row * E, first, E, live), 0.0)
    else:
        d_p = load_slots(d_weights + row * K, chosen, K)
    x = load_rows(logits + row * E, first, E, live)
    p = shares(x, chosen, real, FUNCTION, NORMALIZE)
    d_x = shares_backward(x, p, d_p * factor, FUNCTION, NORMALIZE)
    if addend is not None:
        d_x += load_rows(addend + row * E, first, E, live)
    if mask is not None:
        d_x = tl.where(unmasked(mask, row, live), d_x, 0.0)
    store_rows(d_logits + row * E, d_x, first, E, live)


def _rule(logits: Tensor, top_k: int, config: RouterConfig) -> tuple[int, float, str, bool, int]:
    """The arguments from `tokens` to K, which all three kernels take."""
    top_k = int(top_k)
    return logits.shape[0], float(config.scaling_factor), config.score_function, config.normalizes(top_k), top_k


def top_k_forward(
    logits: Tensor, top_k: int, config: RouterConfig, bias: Tensor | None = None, dense: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    bitmap, weights = empty_choice(logits, top_k, config, bias, dense)
    grid, tile = row_tiling(*logits.shape)
    top_k_forward_kernel[grid](
        logits, contiguous(bias), contiguous(mask), bitmap, weights, *_rule(logits, top_k, config), dense,
        config.use_pre_softmax, *config.group_limit(int(top_k)) or (None, None, None), **tile,
    )  # fmt: skip
    return bitmap, weights


def weigh(logits: Tensor, bitmap: Tensor | None, top_k: int, config: RouterConfig) -> Tensor:
    weights = empty_weights(logits, bitmap, top_k)
    grid, tile = row_tiling(*logits.shape)
    weigh_kernel[grid](logits, bitmap, weights, *_rule(logits, top_k, config), **tile)
    return weights


def weights_backward(
    logits: Tensor, bitmap: Tensor | None, d_weights: Tensor, top_k: int, config: RouterConfig, dense: bool,
    mask: Tensor | None = None, addend: Tensor | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    d_logits = logits.new_empty(logits.shape, dtype=dtype)
    grid, tile = row_tiling(*logits.shape)
    weights_backward_kernel[grid](
        logits, bitmap, d_weights, contiguous(mask), contiguous(addend), d_logits, *_rule(logits, top_k, config), dense,
        **tile,
    )  # fmt: skip
    return d_logits
