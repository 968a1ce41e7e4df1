"""Kernel of slots.py."""

import triton.language as tl
from torch import Tensor

from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2

COLUMNS = 512


@kernel()
def sum_slots_kernel(
    rows: tl.tensor, bitmap: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    byte = tl.load(bitmap + token * ((EXPERTS + 7) // 8) + expert // 8, expert < EXPERTS, other=0).to(tl.int32)
    used, total = tl.sum(byte >> (expert % 8) & 1), tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(SLOTS):
        values = tl.load(rows + (token * SLOTS + slot) * WIDTH + column, (slot < used) & (column < WIDTH), other=0)
        total += values.to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def sum_slots(rows: Tensor, bitmap: Tensor, experts: int) -> Tensor:
    tokens, slots, width = rows.shape
    out = rows.new_empty(tokens, width)
    sum_slots_kernel[tokens, cdiv(width, COLUMNS)](
        rows, bitmap.contiguous(), out, experts, next_power_of_2(experts), slots, width, COLUMNS
    )
    return out
