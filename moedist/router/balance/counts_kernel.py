"""Kernel of counts.py. Its atomics are on integers, so their order does not matter."""

import triton.language as tl
from torch import Tensor

from moedist.router.balance import counts as reference
from moedist.router.bits_device import load_bits
from moedist.runtime.launch import kernel
from moedist.runtime.sizes import cdiv

ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(32)
FOR_BIAS, CHOSEN, DROPPED = map(tl.constexpr, (reference.FOR_BIAS, reference.CHOSEN, reference.DROPPED))


@kernel("tokens")
def add_counts_kernel(
    chosen: tl.tensor, kept: tl.tensor, counts: tl.tensor, tokens: tl.tensor, E: tl.constexpr
) -> None:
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


def add_counts(chosen: Tensor, kept: Tensor | None, counts: Tensor) -> None:
    tokens, experts = chosen.shape[0], counts.shape[1]
    add_counts_kernel[cdiv(tokens, ROWS.value), cdiv(experts, COLUMNS.value)](chosen, kept, counts, tokens, experts)
