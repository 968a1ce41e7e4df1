"""The flow of the recipe "bf16"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.comm.permute import gather_pairs
from moedist.experts.activation import activate, activate_backward
from moedist.experts.flows.base import Flow, Hidden, Pairs
from moedist.experts.weights import as_stack
from moedist.quant.encoded import Operand


@dataclass(frozen=True)
class Unquantized(Flow):
    """Everything in `dtype`."""

    dtype: torch.dtype

    def encode_tokens(self, x: Tensor, gradient: bool = False) -> Tensor:
        return x.to(self.dtype).contiguous()

    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[Operand, Tensor | None]:
        return Operand(as_stack(weight).to(self.dtype)), weight if keep else None

    def transposed_weight(self, kept: Tensor) -> Operand:
        return Operand(as_stack(kept).to(self.dtype).mT)

    def gather(self, tokens: Tensor, pairs: Pairs, gradient: bool = False) -> Operand:
        return Operand(gather_pairs(tokens, pairs.source))

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Operand:
        return Operand(activate(z, pairs.groups, activation))

    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden:
        h, dz, d_weights = activate_backward(z, dh, pairs.weights, pairs.groups, activation)
        return Hidden(h, dz, Operand(dz), None, d_weights)

    def outer_sides(
        self, tokens: Tensor, hidden: Tensor, pairs: Pairs, down: bool, gathered: Operand | None = None
    ) -> tuple[Operand, Operand]:
        return gathered or self.gather(tokens, pairs), Operand(hidden)
