"""The backend for GPUs without FP4 tensor cores, and for any recipe that mixes formats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moedist.experts.activation.quantizing import activate_backward_quantized, activate_quantized
from moedist.experts.backends.base import OnValues
from moedist.experts.backends.values import DgradInputs, Pairs, WgradInputs
from moedist.experts.weights import as_stack
from moedist.gemm.decoding import decode_rows
from moedist.gemm.operands.fold import fold_factors
from moedist.gemm.operands.gather import gather, gather_transposed
from moedist.quant.formats import Format
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.outputs import Operand, Outputs
from moedist.quant.qtensor import QTensor
from moedist.quant.stack import quantize_stack
from moedist.recipe import RecipeFormats
from moedist.w4a16.operands import as_operand, as_transposed_operand
from moedist.w4a16.weight import Stored


@dataclass(frozen=True, kw_only=True)
class Decoded(OnValues[QTensor]):
    """Each matrix is quantized once. The kernel that quantizes or permutes it also writes its decoded values.

    operand: the dtype of those values, e4m3 or bf16.
    """

    formats: RecipeFormats
    operand: torch.dtype

    def token_form(self, gradient: bool) -> Format:
        return self.formats.gradients if gradient else self.formats.tokens

    def quantize_weight(self, weight: Tensor, save: bool) -> tuple[Operand, QTensor | None]:
        outputs = Outputs("plain" if save else None, self.operand, self.formats.weights)
        quantized = quantize_stack(as_stack(weight).contiguous(), outputs)
        return quantized.operand, quantized.packed if save else None

    def dgrad_weight(self, saved: QTensor) -> Operand:
        return Operand(gather_transposed(saved, None, None, self.operand)[:, :, : saved.shape[1]], saved.outer_scale)

    def frozen_weight(self, weight: Stored) -> Operand:
        return as_operand(weight.tiled, Outputs(None, self.operand)).operand

    def frozen_dgrad_weight(self, weight: Stored) -> Operand:
        return as_transposed_operand(weight.tiled, self.operand)

    def values_of(self, hidden: QTensor) -> Operand:
        if hidden.number_format.block:
            return decode_rows(hidden, self.operand)
        return Operand(hidden.codes.view(torch.float8_e4m3fn), hidden.outer_scale)

    def permute(self, tokens: QTensor, pairs: Pairs, gradient: bool = False) -> Operand:
        return gather(tokens, pairs.source, pairs.groups, Outputs(None, self.operand, tokens.number_format)).operand

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Operand:
        return activate_quantized(z, pairs.groups, activation, Outputs(None, self.operand, self.formats.hidden)).operand

    def activate_backward(
        self, z: Operand, dh: Tensor, pairs: Pairs, activation: str
    ) -> tuple[QTensor, QTensor, DgradInputs[Operand]]:
        formats = self.formats
        outputs = Outputs("blocked", None, formats.hidden), Outputs("blocked", self.operand, formats.gradients)
        seed = draw_seed(dh.device, self.stochastic and formats.gradients.is_fp4)
        h, dz, d_weights = activate_backward_quantized(z, dh, pairs.groups, activation, *outputs, seed)
        return h.packed, dz.packed, DgradInputs(pairs, dz.operand, pairs.weights, d_weights)

    def wgrad_sides(self, inputs: WgradInputs[QTensor, Operand]) -> tuple[Operand, Operand]:
        """Both outer scales and the routing weight lie along the sum, so they are folded into the tokens."""
        tokens, hidden, pairs, groups = inputs.tokens, inputs.hidden, inputs.pairs, inputs.pairs.groups
        assert tokens.outer_scale is not None and hidden.outer_scale is not None
        relative, peaks = fold_factors(tokens.outer_scale, pairs.source, hidden.outer_scale, pairs.weights, groups)
        folded = gather_transposed(tokens, pairs.source, groups, self.operand, relative)
        return Operand(folded, peaks), Operand(gather_transposed(hidden, None, groups, self.operand))
