"""The flow for cards without FP4 instructions: whatever quantizes or gathers also writes the decoded operand."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.experts.activation_fp4 import activate_backward_fp4, activate_fp4
from moedist.experts.flows.base import Flow, Hidden, Pairs
from moedist.experts.weights import as_stack
from moedist.quant.encode import encode
from moedist.quant.encoded import Encoded, Operand, Outputs
from moedist.quant.fold import fold_factors
from moedist.quant.gather import gather, gather_transposed
from moedist.quant.noise import draw_seed
from moedist.quant.qtensor import QTensor
from moedist.quant.stack import encode_stack


@dataclass(frozen=True)
class Decoded(Flow):
    """Each matrix is quantized once. The backward's GEMMs take the decoded values as they are."""

    format: str
    gradient_format: str
    operand: torch.dtype
    stochastic: bool
    dtype: torch.dtype = torch.bfloat16

    def encode_tokens(self, x: Tensor, gradient: bool = False) -> QTensor:
        outputs = Outputs("plain", None, self.gradient_format if gradient else self.format)
        return encode(x.contiguous(), outputs, seed=draw_seed(x.device, gradient and self.stochastic)).packed

    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[Operand, QTensor | None]:
        outputs = Outputs("plain" if keep else None, self.operand, self.format)
        encoded = encode_stack(as_stack(weight).contiguous(), outputs)
        return encoded.operand, encoded.packed if keep else None

    def blank_weight(self, shape: torch.Size, like: Tensor) -> QTensor:
        """Empty tensors, shaped as what `encode_weight` keeps."""
        outer_scale = like.new_empty(shape[0], dtype=torch.float32)
        return Encoded.empty(shape, like, Outputs("plain", None, self.format), None, "group", outer_scale).packed

    def transposed_weight(self, kept: QTensor) -> Operand:
        return Operand(gather_transposed(kept, None, None, self.operand)[:, :, : kept.shape[1]], kept.outer_scale)

    def gather(self, tokens: QTensor, pairs: Pairs, gradient: bool = False) -> Operand:
        return gather(tokens, pairs.source, pairs.groups, Outputs(None, self.operand, tokens.format)).operand

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Operand:
        return activate_fp4(z, pairs.groups, activation, Outputs(None, self.operand, self.format)).operand

    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden:
        outputs = Outputs("blocked", None, self.format), Outputs("blocked", self.operand, self.gradient_format)
        seed = draw_seed(dh.device, self.stochastic)
        h, dz, d_weights = activate_backward_fp4(z, dh, pairs.groups, activation, *outputs, seed)
        return Hidden(h.packed, dz.packed, dz.operand, pairs.weights, d_weights)

    def outer_sides(
        self, tokens: QTensor, hidden: QTensor, pairs: Pairs, down: bool, gathered: Operand | None = None
    ) -> tuple[Operand, Operand]:
        """Both outer scales and w lie along the sum. They go into the tokens, which are decoded last."""
        assert tokens.outer_scale is not None and hidden.outer_scale is not None
        groups = pairs.groups
        relative, peaks = fold_factors(tokens.outer_scale, pairs.source, hidden.outer_scale, pairs.weights, groups)
        folded = gather_transposed(tokens, pairs.source, groups, self.operand, relative)
        return Operand(folded, peaks), Operand(gather_transposed(hidden, None, groups, self.operand))
