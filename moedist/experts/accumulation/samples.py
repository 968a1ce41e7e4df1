"""A few values from all over a stack of matrices, by which a change of it is noticed."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moedist.runtime.kernels import with_kernel

SAMPLE_SIZE = 4096


class Sample(NamedTuple):
    """About SAMPLE_SIZE values of a weight, as they are and as they were.

    now: a view [G, A, B, C] of their bits.
    then: a contiguous copy of that view, from when the sample was taken.
    """

    now: Tensor
    then: Tensor

    @classmethod
    def of(cls, weight: Tensor, then: Tensor | None = None) -> Self:
        """Sample a stack [G, N, K], or one of interleaved halves [G, 2, N/2, K]. `then` is an earlier sample's."""
        side = max(2, int((SAMPLE_SIZE / int(weight.shape[0])) ** 0.5))
        bits = weight.view(torch.int16 if weight.itemsize == 2 else torch.int32)
        now = bits[..., :: weight.shape[-2] // side | 1, :: weight.shape[-1] // side | 1]
        now = now[:, None] if now.ndim == 3 else now
        return cls(now, now.clone(memory_format=torch.contiguous_format) if then is None else then)

    @property
    def device(self) -> torch.device:
        return self.now.device


@with_kernel()
def unchanged(first: Sample, second: Sample) -> Tensor:
    """Whether both are as they were, as a bool on the device."""
    return (first.now == first.then).all() & (second.now == second.then).all()
