"""Tensors whose rows start at multiples of 16 bytes, as TMA and vector loads need."""

import torch
from torch import Tensor

from moedist.runtime.replay.recording import is_aligned
from moedist.runtime.sizes import round_up


def aligned_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    padded = like.new_empty((*shape[:-1], round_up(shape[-1], 16 // dtype.itemsize)), dtype=dtype)
    return padded if padded.shape == shape else padded[..., : shape[-1]]


def aligned(x: Tensor) -> Tensor:
    """Return x, or a copy with such rows, as for unquantized layers of odd sizes or views into flat buffers."""
    unit = 16 // x.itemsize
    if x.stride(-1) == 1 and is_aligned(x) and all(s > 0 and s % unit == 0 for s in x.stride()[:-1]):
        return x
    return aligned_empty(x, x.shape, x.dtype).copy_(x)
