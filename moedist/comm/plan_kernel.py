"""Kernels of plan.py: count what each block of tokens sends to each rank, and then place each token's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moedist.comm.plan import Sharding, empty_plan
from moedist.router.routing import Routing
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

BLOCK_TOKENS = tl.constexpr(128)


@triton.jit
def _block_of_tokens(tokens: tl.tensor) -> tl.tuple:
    """This program's first token, and the end of its chunk."""
    tokens, chunk, chunks = tokens.to(tl.int64), tl.program_id(1), tl.num_programs(1)
    return tokens * chunk // chunks + tl.program_id(0) * BLOCK_TOKENS, tokens * (chunk + 1) // chunks


@triton.jit
def _pairs_by_rank(
    bitmap: tl.tensor, token: tl.tensor, rank: tl.tensor, mask: tl.tensor, W: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Count each token's bits among each rank's SPAN experts, a byte at a time."""
    pairs = tl.zeros(mask.shape, tl.int32)
    for step in range(SPAN // 8 if SPAN % 8 == 0 else SPAN // 8 + 2):
        at = rank * SPAN // 8 + step
        low, high = tl.maximum(rank * SPAN - 8 * at, 0), tl.minimum(tl.maximum((rank + 1) * SPAN - 8 * at, 0), 8)
        bits = tl.load(bitmap + token * ((W * SPAN + 7) // 8) + at, mask & (high > 0), other=0).to(tl.int32)
        bits &= (1 << high) - (1 << low)
        bits -= bits >> 1 & 0x55
        bits = (bits & 0x33) + (bits >> 2 & 0x33)
        pairs += bits + (bits >> 4) & 0x0F
    return pairs


@triton.jit
def _hits(pairs: tl.tensor, SLOTS: tl.constexpr) -> tl.tuple:
    """Give 1 where a token goes to a rank, and its slot. The ranks that it skips get the slots after those."""
    hits = (pairs > 0).to(tl.int32)
    so_far = tl.cumsum(hits, 1)
    skipped = tl.arange(0, pairs.shape[1])[None, :] - so_far
    slot = tl.where(hits == 1, so_far - 1, tl.sum(hits, 1, keep_dims=True) + skipped)
    return tl.where(slot < SLOTS, hits, 0), slot  # safe if a row has extra bits


@kernel("tokens")
def count_by_rank_kernel(
    bitmap: tl.tensor, counts: tl.tensor, tokens: tl.tensor,
    W: tl.constexpr, SPAN: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    first, end = _block_of_tokens(tokens)
    rank = tl.arange(0, RANKS)[None, :]
    rows, pairs = tl.zeros((ROWS, RANKS), tl.int32), tl.zeros((ROWS, RANKS), tl.int32)
    for start in range(0, BLOCK_TOKENS, ROWS):
        token = first + start + tl.arange(0, ROWS)[:, None]
        found = _pairs_by_rank(bitmap, token, rank, (token < end) & (rank < W), W, SPAN)
        rows += _hits(found, SLOTS)[0]
        pairs += found
    counts += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * RANKS + rank
    tl.store(counts, tl.sum(rows, 0, keep_dims=True))
    tl.store(counts + RANKS, tl.sum(pairs, 0, keep_dims=True))


@triton.jit
def _sum_blocks(counts: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    total = tl.zeros((ROWS, RANKS), tl.int32)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)[:, None]
        total += tl.load(counts + block * 2 * RANKS + tl.arange(0, RANKS)[None, :], block < blocks, other=0)
    return tl.sum(total, 0)


@kernel("tokens", "room")
def place_by_rank_kernel(
    bitmap: tl.tensor, counts: tl.tensor, blank: tl.tensor, position: tl.tensor, headers: tl.tensor, tokens: tl.tensor,
    room: tl.tensor, W: tl.constexpr, SPAN: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
    WORDS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """`room` is 0 without budgets. The first block of each chunk also writes the headers."""
    first, end = _block_of_tokens(tokens)
    rank, chunk = tl.arange(0, RANKS), tl.program_id(1)
    counts += chunk * tl.num_programs(0) * 2 * RANKS
    rows = _sum_blocks(counts, tl.num_programs(0), ROWS, RANKS)
    taken = _sum_blocks(counts, tl.program_id(0), ROWS, RANKS)
    starts = tl.where(room > 0, rank * room, tl.cumsum(rows, 0) - rows)
    for start in range(0, BLOCK_TOKENS, ROWS):
        token = first + start + tl.arange(0, ROWS)[:, None]
        mask = (token < end) & (rank < W)[None, :]
        hits, slot = _hits(_pairs_by_rank(bitmap, token, rank[None, :], mask, W, SPAN), SLOTS)
        place = taken[None, :] + tl.cumsum(hits, 0) - 1
        row = tl.where((hits == 1) & ((room == 0) | (place < room)), starts[None, :] + place, -1)
        tl.store(position + token * SLOTS + slot, row, mask & (slot < SLOTS))
        taken += tl.sum(hits, 0)

    if tl.program_id(0) == 0:
        pairs = _sum_blocks(counts + RANKS, tl.num_programs(0), ROWS, RANKS)
        tl.store(headers + rank * WORDS + 2 * chunk, rows, rank < W)
        tl.store(headers + rank * WORDS + 2 * chunk + 1, pairs, rank < W)
        word = tl.arange(0, LANES)
        copied = (chunk == 0) & (word >= 2 * tl.num_programs(1)) & (word < WORDS)
        words = tl.load(blank + word, copied)
        for peer in range(W):
            tl.store(headers + peer * WORDS + word, words, copied)


def plan_rows(routing: Routing, sharding: Sharding, blank: Tensor) -> tuple[Tensor, Tensor]:
    position, headers = empty_plan(routing, sharding, blank)
    (tokens, slots), bitmap, chunks = position.shape, routing.bitmap.contiguous(), sharding.options.chunks
    ranks, words = next_power_of_2(int(sharding.ranks)), blank.shape[1]
    blocks = cdiv(tokens, chunks) // BLOCK_TOKENS.value + 1  # at least one, for the headers
    constants = sharding.ranks, len(sharding.experts), slots, max(1, min(BLOCK_TOKENS.value, 1024 // ranks)), ranks
    counts = blank.new_empty(chunks * blocks, 2 * ranks)
    count_by_rank_kernel[blocks, chunks](bitmap, counts, tokens, *constants)
    place_by_rank_kernel[blocks, chunks](
        bitmap, counts, blank, position, headers, tokens, sharding.room or 0, *constants, words, next_power_of_2(words)
    )
    return position, headers
