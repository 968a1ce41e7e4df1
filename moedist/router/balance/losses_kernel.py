"""Kernels of losses.py: sum over runs of tokens, add up each sequence's runs if they have a loss, and finish.

A row of *sums* holds Σ p [E], then the counts n [E], then the sum of the squared logsumexps, and then padding.
"""

import triton
import triton.language as tl
from torch import Tensor

from moedist.router.balance.losses import LossRule, Slopes, empty_losses
from moedist.router.scores_device import logsumexp, shares, shares_backward, softmax
from moedist.router.tile_device import (
    columns,
    contiguous,
    load_chosen,
    load_rows,
    locate,
    row_tiling,
    store_rows,
    unmasked,
)
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2, round_up

RUN_UNIT, RUNS = 32, 256  # a run is a multiple of RUN_UNIT tokens, and long enough that the batch has about RUNS
TILES = 4  # how many of `row_tiling`'s tiles a program sums at a time
ADDED_ROWS, ADDED_COLUMNS = tl.constexpr(32), tl.constexpr(32)


@kernel("length", "run", "runs")
def sum_scores_kernel(
    logits: tl.tensor, bitmap: tl.tensor, mask: tl.tensor, sums: tl.tensor, length: tl.tensor, run: tl.tensor,
    runs: tl.tensor, FUNCTION: tl.constexpr, Z: tl.constexpr, WIDTH: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums one of a sequence's `runs`."""
    sequence, begin = tl.program_id(0) // runs, tl.program_id(0) % runs * run
    end, first = tl.minimum(begin + run, length), 8 * tl.arange(0, BYTES)[None, None, :]
    real, squares = columns(first) < E, tl.zeros((1, ROWS, 1), tl.float32)
    scores, counts = tl.zeros((8, ROWS, BYTES), tl.float32), tl.zeros((8, ROWS, BYTES), tl.float32)
    for start in range(begin, end, ROWS):
        token = start + tl.arange(0, ROWS)[None, :, None]
        row = sequence.to(tl.int64) * length + token
        live = unmasked(mask, row, token < end)
        x = load_rows(logits + row * E, first, E, live)
        scores += tl.where(live, shares(x, real, real, FUNCTION, True), 0.0)
        counts += load_chosen(bitmap, row, live, first, E).to(tl.float32)
        if Z:
            total = logsumexp(x, real)
            squares += tl.where(live, total * total, 0.0)
    sums += tl.program_id(0).to(tl.int64) * WIDTH
    tl.store(sums + columns(first), tl.sum(scores, 1, keep_dims=True), real)
    tl.store(sums + E + columns(first), tl.sum(counts, 1, keep_dims=True), real)
    tl.store(sums + 2 * E, tl.sum(squares))


@kernel("runs")
def add_runs_kernel(sums: tl.tensor, totals: tl.tensor, runs: tl.tensor, WIDTH: tl.constexpr, E: tl.constexpr) -> None:
    sequence, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ADDED_COLUMNS + tl.arange(0, ADDED_COLUMNS)
    total = tl.zeros((ADDED_ROWS, ADDED_COLUMNS), tl.float32)
    for start in range(0, runs, ADDED_ROWS):
        run = start + tl.arange(0, ADDED_ROWS)[:, None]
        total += tl.load(sums + (sequence * runs + run) * WIDTH + column, (run < runs) & (column <= 2 * E), other=0)
    tl.store(totals + sequence * WIDTH + column, tl.sum(total, 0), column <= 2 * E)


@triton.jit
def _auxiliary_slopes(counts: tl.tensor, E: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    pairs = tl.maximum(tl.sum(counts, 1, keep_dims=True), 1.0)
    return counts * (E * K) / (pairs * pairs)


@kernel("count")
def balancing_losses_kernel(
    sums: tl.tensor, global_counts: tl.tensor, losses: tl.tensor, shared: tl.tensor, factors: tl.tensor,
    by_sequence: tl.tensor, count: tl.tensor, aux: tl.tensor, sequence_aux: tl.tensor, global_aux: tl.tensor,
    z: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up `count` rows of sums, one for each sequence if those have a loss. A loss is off with None."""
    expert = tl.arange(0, COLUMNS)[None, :]
    scores, counts = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, 1), tl.float32)
    sequence_losses, sequences = tl.zeros_like(squares), tl.zeros_like(squares)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        live = (row < count) & (expert < E)
        p = tl.load(sums + row * WIDTH + expert, live, other=0)
        n = tl.load(sums + row * WIDTH + E + expert, live, other=0)
        scores, counts = scores + p, counts + n
        squares += tl.load(sums + row * WIDTH + 2 * E, row < count, other=0)
        if sequence_aux is not None:
            of_sequence = _auxiliary_slopes(n, E, K)
            tl.store(by_sequence + row * E + expert, of_sequence, live)
            sequence_losses += tl.sum(p * of_sequence, 1, keep_dims=True)
            sequences += tl.minimum(tl.sum(n, 1, keep_dims=True), 1.0)

    all_scores, all_counts = tl.sum(scores, 0, keep_dims=True), tl.sum(counts, 0, keep_dims=True)
    own, slopes = _auxiliary_slopes(all_counts, E, K), tl.zeros((1, COLUMNS), tl.float32)
    per_sequence, per_square = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if aux is not None:
        slopes += aux * own
        tl.store(losses, aux * tl.sum(all_scores * own))
        losses += 1
    if sequence_aux is not None:
        per_sequence = sequence_aux / tl.maximum(tl.sum(sequences), 1.0)
        tl.store(losses, per_sequence * tl.sum(sequence_losses))
        losses += 1
    if global_aux is not None:
        over_ranks = own
        if global_counts is not None:
            over_ranks = _auxiliary_slopes(tl.load(global_counts + expert, expert < E, other=0).to(tl.float32), E, K)
            over_ranks *= tl.load(global_counts + E).to(tl.float32)
        slopes += global_aux * over_ranks
        tl.store(losses, global_aux * tl.sum(all_scores * over_ranks))
        losses += 1
    if z is not None:
        per_square = z / tl.maximum(tl.sum(all_counts) / K, 1.0)
        tl.store(losses, per_square * tl.sum(squares))
    tl.store(shared + expert, slopes, expert < E)
    tl.store(factors, per_sequence)
    tl.store(factors + 1, per_square)


@kernel("tokens", "length")
def losses_backward_kernel(
    logits: tl.tensor, mask: tl.tensor, shared: tl.tensor, factors: tl.tensor, by_sequence: tl.tensor, scale: tl.tensor,
    d_logits: tl.tensor, tokens: tl.tensor, length: tl.tensor, FUNCTION: tl.constexpr, Z: tl.constexpr,
    E: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    row, live, first = locate(tokens, ROWS, BYTES)
    real, x = columns(first) < E, load_rows(logits + row * E, first, E, live)
    d_p = load_rows(shared + 0 * row, first, E, live)
    if by_sequence is not None:
        d_p += tl.load(factors) * load_rows(by_sequence + row // length * E, first, E, live)
    d_x = shares_backward(x, shares(x, real, real, FUNCTION, True), d_p, FUNCTION, True)
    if Z:
        d_x += 2 * tl.load(factors + 1) * logsumexp(x, real) * softmax(x, real)
    store_rows(d_logits + row * E, tl.where(unmasked(mask, row, live), tl.load(scale) * d_x, 0.0), first, E, live)


def balancing_losses(
    logits: Tensor, rule: LossRule, sequences: int, length: int, top_k: int, bitmap: Tensor, mask: Tensor | None,
    global_counts: Tensor | None,
) -> tuple[Tensor, Slopes]:  # fmt: skip
    tokens, experts = logits.shape[0], int(logits.shape[1])
    losses, slopes = empty_losses(logits, rule, sequences)
    if not rule.sequence_aux:
        sequences, length = 1, tokens
    run, width = RUN_UNIT * (tokens // (RUN_UNIT * RUNS + 1) + 1), round_up(2 * experts + 1, 16)
    runs, (_, tile) = cdiv(length, run), row_tiling(tokens, experts)
    sums, tile = logits.new_empty(sequences * runs, width), tile | {n: TILES * tile[n] for n in ("ROWS", "num_warps")}
    sum_scores_kernel[(sequences * runs,)](
        logits, bitmap.contiguous(), contiguous(mask), sums, length, run, runs, rule.function, rule.z != 0, width,
        **tile,
    )  # fmt: skip
    if rule.sequence_aux:
        totals = logits.new_empty(sequences, width)
        add_runs_kernel[sequences, cdiv(width, ADDED_COLUMNS.value)](sums, totals, runs, width, experts)
        sums = totals
    padded = next_power_of_2(experts)
    balancing_losses_kernel[(1,)](
        sums, global_counts, losses, *slopes, sums.shape[0], *[coefficient or None for coefficient in rule[:-1]],
        int(top_k), width, experts, min(256, 4096 // padded), padded, num_warps=8,
    )  # fmt: skip
    return losses, slopes


def losses_backward(
    logits: Tensor, function: str, z: bool, length: int, mask: Tensor | None, slopes: Slopes, scale: Tensor
) -> Tensor:
    d_logits, (grid, tile) = logits.new_empty(logits.shape), row_tiling(*logits.shape)
    losses_backward_kernel[grid](
        logits, contiguous(mask), *slopes, scale, d_logits, logits.shape[0], length, function, z, **tile
    )
    return d_logits
