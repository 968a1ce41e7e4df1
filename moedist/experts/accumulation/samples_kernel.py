"""Kernel of samples.py: one program for both samples."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moedist.experts.accumulation.samples import Sample
from moedist.runtime.kernels.launch import kernel


@triton.jit
def _differences(sample: tl.tuple, SHAPE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    now, then, strides = sample
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2] * SHAPE[3]
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, SIZE, BLOCK):
        at = start + tl.arange(0, BLOCK)
        rest, offset = at, tl.zeros((BLOCK,), tl.int64)
        for axis in tl.static_range(3, -1, -1):
            offset += (rest % SHAPE[axis]).to(tl.int64) * strides[axis]
            rest //= SHAPE[axis]
        found |= (tl.load(now + offset, at < SIZE, other=0) != tl.load(then + at, at < SIZE, other=0)).to(tl.int32)
    return found


@kernel()
def unchanged_kernel(
    first: tl.tuple, second: tl.tuple, out: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tl.store(out, tl.max(_differences(first, FIRST, BLOCK) | _differences(second, SECOND, BLOCK)) == 0)


def _lowered(sample: Sample) -> tuple[Any, ...]:
    return sample.now, sample.then, sample.now.stride()


def unchanged(first: Sample, second: Sample) -> Tensor:
    out = first.now.new_empty((), dtype=torch.bool)
    shapes = tuple(first.now.shape), tuple(second.now.shape)
    unchanged_kernel[(1,)](_lowered(first), _lowered(second), out, *shapes, 2048, num_warps=16)
    return out
