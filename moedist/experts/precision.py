"""The steps of the expert MLP that depend on the recipe. passes.py calls them in one order for every recipe.

A matrix passes between the steps either as *rows*, the form in which it is sent and kept (a tensor or a `QTensor`), or
as an `Operand`, which lives only until its GEMM has run.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from moedist.comm.exchange import Rows
from moedist.comm.permute import gather_pairs
from moedist.experts.activation import activate, activate_backward
from moedist.experts.activation_fp4 import activate_backward_fp4, activate_fp4
from moedist.gemm.quantized import operand_dtype, require_fp8
from moedist.quant.encode import encode
from moedist.quant.encoded import Operand, Outputs
from moedist.quant.fold import fold_factors
from moedist.quant.gather import gather, gather_transposed
from moedist.quant.groups import Groups
from moedist.quant.noise import draw_seed
from moedist.quant.qtensor import QTensor
from moedist.quant.stack import encode_stack
from moedist.recipe import Recipe


@dataclass(frozen=True)
class Pairs:
    """A rank's (row, expert) pairs: their groups, and the `source`, `position` and `weights` of their `Order`."""

    groups: Groups
    source: Tensor
    position: Tensor
    weights: Tensor


class Hidden(NamedTuple, Generic[Rows]):
    """What the activation's backward gives: h and dz as rows, dz as an operand with its row factor, and dw."""

    h: Rows
    dz: Rows
    dz_operand: Operand
    dz_factor: Tensor | None
    d_weights: Tensor


@dataclass(frozen=True)
class Unquantized:
    """Everything in `dtype`. With `narrow`, the pre-activation is kept in 8 bits."""

    dtype: torch.dtype
    narrow: bool

    def encode_tokens(self, x: Tensor, gradient: bool = False) -> Tensor:
        return x.to(self.dtype).contiguous()

    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[Operand, Tensor | None]:
        """The forward's operand, and if `keep`, what `transposed_weight` needs."""
        return Operand(weight.to(self.dtype)), weight if keep else None

    def transposed_weight(self, kept: Tensor) -> Operand:
        return Operand(kept.to(self.dtype).mT)

    def gather(self, tokens: Tensor, pairs: Pairs) -> Operand:
        return Operand(gather_pairs(tokens, pairs.source))

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Operand:
        return Operand(activate(z, pairs.groups, activation))

    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden[Tensor]:
        h, dz, d_weights = activate_backward(z, dh, pairs.weights, pairs.groups, activation)
        return Hidden(h, dz, Operand(dz), None, d_weights)

    def outer_sides(
        self, tokens: Tensor, hidden: Tensor, pairs: Pairs, gathered: Operand | None = None
    ) -> tuple[Operand, Operand]:
        """The operands of a weight gradient: `tokens`, which may be at hand already `gathered`, and h or dz."""
        return gathered or self.gather(tokens, pairs), Operand(hidden)


@dataclass(frozen=True)
class NVFP4:
    """Rows in NVFP4, decoded once per GEMM to `operand`. GEMM results and returned rows are bf16."""

    operand: torch.dtype
    stochastic: bool
    narrow: bool
    dtype: torch.dtype = torch.bfloat16

    def _seed(self, like: Tensor) -> Tensor | None:
        return draw_seed(like.device) if self.stochastic else None

    def encode_tokens(self, x: Tensor, gradient: bool = False) -> QTensor:
        return encode(x.contiguous(), Outputs("plain"), seed=self._seed(x) if gradient else None).packed

    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[Operand, QTensor | None]:
        encoded = encode_stack(weight.contiguous(), self.operand, keep)
        return encoded.operand, encoded.packed if keep else None

    def transposed_weight(self, kept: QTensor) -> Operand:
        return Operand(gather_transposed(kept, None, None, self.operand)[:, :, : kept.shape[1]], kept.outer_scale)

    def gather(self, tokens: QTensor, pairs: Pairs) -> Operand:
        return gather(tokens, pairs.source, pairs.groups, Outputs(operand=self.operand)).operand

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Operand:
        return activate_fp4(z, pairs.groups, activation, Outputs(operand=self.operand)).operand

    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden[QTensor]:
        outputs = Outputs("blocked"), Outputs("blocked", self.operand)
        h, dz, d_weights = activate_backward_fp4(z, dh, pairs.groups, activation, *outputs, self._seed(dh))
        return Hidden(h.packed, dz.packed, dz.operand, pairs.weights, d_weights)

    def outer_sides(
        self, tokens: QTensor, hidden: QTensor, pairs: Pairs, gathered: Operand | None = None
    ) -> tuple[Operand, Operand]:
        """Both outer scales and w lie along the sum. They go into the tokens, which are decoded last."""
        groups = pairs.groups
        relative, peaks = fold_factors(tokens.outer_scale, pairs.source, hidden.outer_scale, pairs.weights, groups)
        folded = gather_transposed(tokens, pairs.source, groups, self.operand, relative)
        return Operand(folded, peaks), Operand(gather_transposed(hidden, None, groups, self.operand))


def choose_precision(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Unquantized | NVFP4:
    """For activations of this dtype on this device."""
    narrow = recipe.preactivation_bits == 8
    if narrow:
        require_fp8(device, "preactivation_bits=8", "16")
    if recipe.quantized:
        return NVFP4(operand_dtype(recipe.matmul, device), recipe.gradient_rounding == "stochastic", narrow)
    return Unquantized(dtype, narrow)
