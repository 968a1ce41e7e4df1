"""Random bits for stochastic rounding: a hash of (seed, row, column), on which a kernel and its twin agree."""

import torch
import torch.distributed as dist
from torch import Tensor

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def draw_seed(device: torch.device) -> Tensor:
    """int32 [2] from torch's generator, mixed with the rank. It stays on the device: a graph replay draws anew."""
    seed = torch.randint(2**30, (2,), dtype=torch.int32, device=device)
    return seed + dist.get_rank() if dist.is_available() and dist.is_initialized() else seed


def _scramble(x: Tensor) -> Tensor:
    x = x * MULTIPLIERS[0]
    return (x ^ x >> 16 & 0xFFFF) * MULTIPLIERS[1]


def noise_like(x: Tensor, seed: Tensor | None) -> Tensor | None:
    """16 random bits, as int32, for each element of x [R, K]. None without a seed."""
    if seed is None:
        return None
    row, column = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape)
    key = _scramble(_scramble(row + seed[0]) + seed[1])
    return _scramble(key[:, None] + column) >> 16 & 0xFFFF
