"""Random bits for stochastic rounding: a hash of (seed, row, column), on which a kernel and its reference agree."""

import torch
import torch.distributed as dist
from torch import Tensor

from moedist.quant.formats import BLOCK
from moedist.quant.formats.floats import NOISE_BITS
from moedist.runtime.replay.recording import ambient

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def draw_seed(device: torch.device, wanted: bool) -> Tensor | None:
    """Draw an int32 [2] seed from torch's generator and the rank. It stays on the device, so graph replays redraw."""
    if not wanted:
        return None
    rank = ambient(_rank)
    return torch.randint(rank, 2**30 + rank, (2,), dtype=torch.int32, device=device)


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _scramble(x: Tensor) -> Tensor:
    x = x * MULTIPLIERS[0]
    x = (x ^ x >> 16 & 0xFFFF) * MULTIPLIERS[1]
    return x ^ x >> 15 & 0x1FFFF


def noise_like(x: Tensor, seed: Tensor | None) -> Tensor | None:
    """Return NOISE_BITS random bits, as int32, for each element of x [R, K], or None without a seed.

    Each block gets one hash, and each of its values the top bits of that hash times an odd number of its own. That is
    exactly uniform, and costs a kernel one multiplication per value.
    """
    if seed is None:
        return None
    sizes = x.shape[0], x.shape[1] // BLOCK, BLOCK
    row, block, element = (torch.arange(size, dtype=torch.int32, device=x.device) for size in sizes)
    key = _scramble(_scramble(row + seed[0]) + seed[1])
    product = _scramble(key[:, None] + block)[..., None] * (_scramble(element + 1) | 1)
    return (product >> 32 - NOISE_BITS & 2**NOISE_BITS - 1).flatten(1)
