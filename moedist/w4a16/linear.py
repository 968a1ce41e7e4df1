"""`W4A16Linear`, a linear layer with 4-bit weights and 16-bit activations."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moedist.runtime.checks import check_integer, check_tokens
from moedist.runtime.precision import in_compute_dtype, without_autocast
from moedist.runtime.replay import recorded
from moedist.w4a16.gemm import dense_gemm, expand
from moedist.w4a16.recompute import decodes_in_registers, run
from moedist.w4a16.tiled import Tiled
from moedist.w4a16.weight import FrozenWeight, Stored, check_freezable, frozen_copy

MAX_DECODED_TOKENS = 256  # a little above this, expanding W once costs less than decoding it for every 64 tokens


class W4A16Linear(nn.Module):
    """`nn.Linear` for inference, with its weight in NVFP4 and its activations as they come.

    Make one with `from_linear`. The constructor gives zeros, to load a state dict into; `dtype` is the bias's.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ):  # fmt: skip
        super().__init__()
        check_integer("in_features", in_features)
        check_integer("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = FrozenWeight((out_features, in_features), device)
        self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype), False) if bias else None

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> Self:
        """A quantized copy, on the same device. `linear` stays as it is."""
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"linear is a {type(linear).__name__}; it must be an nn.Linear")
        check_freezable("linear.weight", linear.weight)
        frozen = cls(linear.in_features, linear.out_features, False, "meta")
        frozen.weight = FrozenWeight.of(linear.weight)
        if linear.bias is not None:
            frozen.bias = frozen_copy(linear.bias)
        return frozen.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        """Map x [..., K] to [..., N], in x's dtype or autocast's."""
        weight, bias = self.weight, self.bias
        if not isinstance(weight, FrozenWeight):
            raise ValueError("this W4A16Linear's weight was replaced, as tying it does; untie it, and use from_linear")
        w, (rows, columns) = weight.stored, weight.shape
        check_tokens(x, columns, w, "in_features")
        if bias is not None and bias.device != x.device:
            raise ValueError(f"x is on {x.device}; it must be on the layer's device, {bias.device}")
        tokens = in_compute_dtype(x if x.ndim == 2 else x.reshape(-1, columns))
        y = run(_forward, _differentiable, (w,), [w.tiles], tokens, bias)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], rows)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


@recorded
def _forward(w: Stored, x: Tensor, bias: Tensor | None) -> Tensor:
    return (_op if torch.compiler.is_compiling() else _linear)(x, *w.tiled, bias)


def _linear(x: Tensor, tiles: Tensor, outer_scale: Tensor, rows: int, columns: int, bias: Tensor | None) -> Tensor:
    if x.shape[0] <= MAX_DECODED_TOKENS and decodes_in_registers(x):
        return dense_gemm(x, Tiled(tiles, outer_scale, rows, columns), bias)
    # As in the kernel, the outer scale multiplies the float32 sums. Applied to the weights, it would round them.
    with without_autocast(x.device):
        if x.is_cuda and x.dtype != torch.float32:
            sums = torch.mm(x, expand(tiles, None, rows, columns, x.dtype)[0].T, out_dtype=torch.float32)
        else:
            sums = x.float() @ expand(tiles, None, rows, columns, torch.float32)[0].T
        y = torch.empty_like(sums, dtype=x.dtype)
        if bias is None:
            return torch.mul(sums, outer_scale, out=y)
        return torch.addcmul(bias.to(x.dtype), sums, outer_scale, out=y)


def _differentiable(w: Stored, x: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, expand(*w.tiled, x.dtype)[0], None if bias is None else bias.to(x.dtype))


_op = torch.library.custom_op("moedist::w4a16_linear", _linear, mutates_args=())
_op.register_fake(lambda x, tiles, outer_scale, rows, columns, bias: x.new_empty(x.shape[0], rows))
