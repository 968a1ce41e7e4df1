"""The gradients of the experts' own parameters, from what the backward has left of each chunk."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import ChunkGradients, Input, WgradInputs
from moedist.experts.sources import SavedWeights
from moedist.quant.qtensor import Rows

# Takes the result of `parameter_gradients`, and gives the gradients for autograd.
Finish = Callable[[list[Any]], list[Tensor | None]]


class GradientDtypes(NamedTuple):
    """The dtype of each gradient that is needed, and None for the others. `weights` are the routing's.

    adapters: those of `Adapters.tensors`.
    postponed: whether an `Mlp`'s gradients are left for a `GradientSum` to finish.
    """

    x: torch.dtype | None
    weights: torch.dtype | None
    up: torch.dtype | None
    down: torch.dtype | None
    up_bias: torch.dtype | None
    down_bias: torch.dtype | None
    adapters: tuple[torch.dtype | None, ...] = ()
    postponed: bool = False


def parameter_gradients(
    backend: Backend[Rows, Input], weights: SavedWeights[Rows, Input], chunks: list[ChunkGradients[Any, Input]],
    dtypes: GradientDtypes, mean: float, join: Callable[[list[Any]], WgradInputs[Rows, Input]] = list.pop,
) -> list[Any]:  # fmt: skip
    """The gradients of an `Mlp`'s tensors and then the adapters', times `mean`. It empties `chunks`, to free them.

    `join` takes a matrix's inputs out of their list, as those of one GEMM. If the gradients are postponed, a matrix has
    those inputs in its place, and a bias's is float32.
    """
    d_up_bias = _summed([chunk.d_up_bias for chunk in chunks], dtypes.up_bias, dtypes.postponed)
    d_down_bias = _summed([chunk.d_down_bias for chunk in chunks], dtypes.down_bias, dtypes.postponed)
    shares = zip(*[(*chunk.d_up_term, *chunk.d_down_term) for chunk in chunks], strict=True)
    d_adapters = [_summed(parts, dtype, False) for parts, dtype in zip(shares, dtypes.adapters, strict=False)]
    down = weights.down, [chunk.down_wgrad for chunk in chunks if dtypes.down], dtypes.down
    up = weights.up, [chunk.up_wgrad for chunk in chunks if dtypes.up], dtypes.up
    chunks.clear()
    if dtypes.postponed:
        return [*[join(inputs) if inputs else None for _, inputs, _ in (up, down)], d_up_bias, d_down_bias, *d_adapters]
    d_down, d_up = (
        None if dtype is None else weight.gradient(backend, backend.wgrad_operands(join(inputs)), dtype, mean)
        for weight, inputs, dtype in (down, up)
    )
    return [d_up, d_down, d_up_bias, d_down_bias, *d_adapters]


def _summed(parts: Sequence[Tensor | None], dtype: torch.dtype | None, wide: bool) -> Tensor | None:
    """A bias's or an adapter's gradient if it has a `dtype`, from each chunk's share."""
    shares = [part for part in parts if part is not None]
    return None if dtype is None else sum(shares[1:], shares[0]).to(torch.float32 if wide else dtype)
