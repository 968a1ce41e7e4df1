"""Kernels of slots.py."""

import torch
import triton.language as tl
from torch import Tensor

from moedist.router.slots import empty_slots
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

VALUES = 128  # the values in a program's widest tile, which one warp holds


@kernel("tokens")
def sort_indices_kernel(
    index: tl.tensor, weights: tl.tensor, packed: tl.tensor, bitmap: tl.tensor, moves: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, E: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """Each round takes the lowest expert that a row has left, with its duplicates. E marks an index that is spent."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, byte = tl.arange(0, SLOTS)[None, :], tl.arange(0, BYTES)[None, :]
    place, live = row * K + column, (row < tokens) & (column < K)
    given = tl.load(index + place, live, other=0).to(tl.int64)
    left = tl.where(live & (given >= 0) & (given < E), given, E).to(tl.int32)
    weight = tl.load(weights + place, live, other=0).to(tl.float32)
    sums, move = tl.zeros((ROWS, SLOTS), tl.float32), tl.full((ROWS, SLOTS), K, tl.int32)
    bits = tl.zeros((ROWS, BYTES), tl.int32)
    for slot in range(K):
        expert = tl.min(left, 1, keep_dims=True)
        taken = (left == expert) & (expert < E)
        sums += tl.where(column == slot, tl.sum(tl.where(taken, weight, 0.0), 1, keep_dims=True), 0.0)
        bits |= tl.where((byte == expert // 8) & (expert < E), 1 << expert % 8, 0)
        move, left = tl.where(taken, slot, move), tl.where(taken, E, left)
    tl.store(packed + place, sums, live)
    tl.store(moves + place, move, live)
    tl.store(bitmap + row * ((E + 7) // 8) + byte, bits.to(tl.uint8), (row < tokens) & (8 * byte < E))


@kernel("count")
def gather_slots_kernel(
    moves: tl.tensor, slots: tl.tensor, out: tl.tensor, count: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    move = tl.load(moves + place, place < count, other=K)
    tl.store(out + place, tl.load(slots + place // K * K + move, move < K, other=0), place < count)


def sort_indices(index: Tensor, weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens, top_k, experts = index.shape[0], int(index.shape[1]), int(num_experts)
    results, slots, width = empty_slots(weights, experts), next_power_of_2(top_k), next_power_of_2(cdiv(experts, 8))
    rows = max(1, VALUES // max(slots, width))
    sort_indices_kernel[(cdiv(tokens, rows),)](
        index.contiguous(), weights.contiguous(), *results, tokens, top_k, experts, rows, slots, width, num_warps=1
    )
    return results


def gather_slots(moves: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    out, top_k = moves.new_empty(moves.shape, dtype=dtype), int(moves.shape[1])
    count = moves.shape[0] * top_k
    gather_slots_kernel[(cdiv(count, VALUES),)](moves, slots.contiguous(), out, count, top_k, VALUES)
    return out
