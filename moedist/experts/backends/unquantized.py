"""The backend of a recipe that quantizes nothing."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from moedist.experts.activation.plain import activate, activate_backward
from moedist.experts.backends.base import OnValues
from moedist.experts.backends.values import DgradInputs, Pairs, WgradInputs
from moedist.experts.weights import as_stack
from moedist.gemm.operands.permute import permute
from moedist.quant.outputs import Operand
from moedist.w4a16.gemm import expand
from moedist.w4a16.weight import Stored


@dataclass(frozen=True, kw_only=True)
class Unquantized(OnValues[Tensor]):
    """Tokens, weights and results are all in `dtype`, and the backward reads the weights themselves."""

    wgrad_reads_permuted: ClassVar[bool] = True

    def token_form(self, gradient: bool) -> torch.dtype:
        return self.dtype

    def quantize_weight(self, weight: Tensor, save: bool) -> tuple[Operand, Tensor | None]:
        return Operand(as_stack(weight).to(self.dtype)), weight if save else None

    def dgrad_weight(self, saved: Tensor) -> Operand:
        return Operand(as_stack(saved).to(self.dtype).mT)

    def frozen_weight(self, weight: Stored) -> Operand:
        return Operand(expand(*weight.tiled, self.dtype))

    def frozen_dgrad_weight(self, weight: Stored) -> Operand:
        return self.dgrad_weight(expand(*weight.tiled, self.dtype))

    def shared_weight(self, weight: Tensor) -> Tensor:
        return as_stack(weight).to(self.dtype)

    def ready_for_dgrad(self, saved: Tensor) -> tuple[Tensor, None]:
        return self.shared_weight(saved), None

    def permute(self, tokens: Tensor, pairs: Pairs, gradient: bool = False) -> Operand:
        return Operand(permute(tokens, pairs.source))

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Operand:
        return Operand(activate(z, pairs.groups, activation))

    def activate_backward(
        self, z: Operand, dh: Tensor, pairs: Pairs, activation: str
    ) -> tuple[Tensor, Tensor, DgradInputs[Operand]]:
        h, dz, d_weights = activate_backward(z, dh, pairs.weights, pairs.groups, activation)
        return h, dz, DgradInputs(pairs, Operand(dz), None, d_weights)

    def wgrad_sides(self, inputs: WgradInputs[Tensor, Operand]) -> tuple[Operand, Operand]:
        return inputs.permuted or self.permute(inputs.tokens, inputs.pairs), Operand(inputs.hidden)
