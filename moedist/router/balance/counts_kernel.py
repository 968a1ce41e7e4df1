"""Kernel of counts.py. Its atomics are on integers, so their order does not matter."""

import triton
import triton.language as tl
from torch import Tensor

from moedist.router.balance import counts as reference
from moedist.router.bits_device import load_bits
from moedist.router.tile_device import contiguous
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv

ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(32)
FOR_BIAS, CHOSEN, DROPPED = map(tl.constexpr, (reference.FOR_BIAS, reference.CHOSEN, reference.DROPPED))


@kernel("tokens")
def add_counts_kernel(
    counts: tl.tensor, loss_sums: tl.tensor, chosen: tl.tensor, kept: tl.tensor, losses: tl.tensor, tokens: tl.tensor,
    E: tl.constexpr, LOSSES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, mask = row * ((E + 7) // 8), (row < tokens)[:, None] & (expert < E)[None, :]
    bits = load_bits(chosen + start, expert, mask)
    total = tl.sum(bits, 0)
    tl.atomic_add(counts + FOR_BIAS * E + expert, total.to(tl.int64), expert < E, sem="relaxed")
    tl.atomic_add(counts + CHOSEN * E + expert, total.to(tl.int64), expert < E, sem="relaxed")
    if kept is not None:
        dropped = total - tl.sum(load_bits(kept + start, expert, mask), 0)
        tl.atomic_add(counts + DROPPED * E + expert, dropped.to(tl.int64), expert < E, sem="relaxed")
    if losses is not None:
        entry = tl.arange(0, triton.next_power_of_2(LOSSES + 1))
        ours = (entry <= LOSSES) & (tl.program_id(0) + tl.program_id(1) == 0)
        added = tl.load(losses + entry, entry < LOSSES, other=1).to(tl.float64)
        tl.store(loss_sums + entry, tl.load(loss_sums + entry, ours) + added, ours)


def add_counts(chosen: Tensor, kept: Tensor | None, losses: Tensor | None, counts: Tensor, loss_sums: Tensor) -> None:
    tokens, experts = chosen.shape[0], int(counts.shape[1])
    add_counts_kernel[max(cdiv(tokens, ROWS.value), 1), cdiv(experts, COLUMNS.value)](
        counts, loss_sums, chosen.contiguous(), contiguous(kept), losses, tokens, experts, int(loss_sums.shape[0]) - 1
    )
