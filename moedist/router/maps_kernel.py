"""Kernel of maps.py."""

import torch
import triton.language as tl
from torch import Tensor

from moedist.router.bits_device import load_bits
from moedist.runtime.kernels.launch import kernel
from moedist.runtime.sizes import cdiv, next_power_of_2


@kernel("tokens")
def unpack_kernel(
    bitmap: tl.tensor, out: tl.tensor, tokens: tl.tensor, E: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    expert = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (row < tokens)[:, None] & (expert < E)[None, :]
    tl.store(
        out + row[:, None] * E + expert[None, :], load_bits(bitmap + row * ((E + 7) // 8), expert, mask) == 1, mask
    )


def unpack(bitmap: Tensor, num_experts: int) -> Tensor:
    num_experts = int(num_experts)
    out = bitmap.new_empty(*bitmap.shape[:-1], num_experts, dtype=torch.bool)
    tokens, columns = out.numel() // num_experts, min(256, next_power_of_2(num_experts))
    rows = 2048 // columns
    unpack_kernel[cdiv(tokens, rows), cdiv(num_experts, columns)](
        bitmap.contiguous(), out, tokens, num_experts, rows, columns
    )
    return out
