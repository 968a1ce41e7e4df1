"""The backends whose GEMMs read only codes and laid-out scales, as FP4 tensor cores do.

Blocks must lie along a GEMM's sum, so the backward quantizes again along the other axis.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moedist.experts.activation.plain import activate, activate_backward
from moedist.experts.activation.quantizing import activate_backward_quantized, activate_quantized
from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import DgradInputs, Pairs, WgradInputs
from moedist.experts.weights import as_stack
from moedist.gemm.decoding import decode_rows
from moedist.gemm.low_rank import expand_into
from moedist.gemm.matmul import Matmul
from moedist.gemm.operands.gather import gather
from moedist.gemm.operands.permute import permute
from moedist.quant.columns import Columns, columns_amax, quantize_columns
from moedist.quant.formats import Format
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.groups import Groups
from moedist.quant.outer import Outer
from moedist.quant.outputs import Operand, Outputs
from moedist.quant.qtensor import QTensor, Rows
from moedist.quant.rows import amax_per_group, quantize_rows
from moedist.w4a16.gemm import expand
from moedist.w4a16.operands import as_operand
from moedist.w4a16.weight import Stored


@dataclass(frozen=True, kw_only=True)
class OnCodes(Backend[Rows, QTensor]):
    """What `Requantized` and `Nvidia` share.

    outputs: the format of all operands, and the layout of their scales.
    """

    outputs: Outputs
    matmul: Matmul

    def _by_rows(self, x: Tensor, groups: Groups | None, noisy: bool = False, block_rows: int = 1) -> QTensor:
        """Quantize x along its rows, with an outer scale per expert if the format has one."""
        format, x = self.outputs.format, x.contiguous()
        outer = Outer.of(amax_per_group(x, groups), format) if format.has_outer_scale else Outer()
        seed = draw_seed(x.device, noisy and self.stochastic)
        return quantize_rows(x, self.outputs, groups, outer, seed, block_rows).packed

    def _by_columns(self, values: Columns, noisy: bool, block_rows: int = 1) -> QTensor:
        """Quantize down the columns likewise, which gives the transpose."""
        format = self.outputs.format
        outer = Outer.of(columns_amax(values), format) if format.has_outer_scale else Outer()
        seed = draw_seed(values.device, noisy and self.stochastic)
        return quantize_columns(values, self.outputs, outer, seed, block_rows)

    def frozen_weight(self, weight: Stored) -> QTensor:
        return as_operand(weight.tiled, self.outputs).packed

    def decoded(self, operand: QTensor) -> Operand:
        return decode_rows(operand, torch.bfloat16)

    def m_grouped_gemm(
        self, a: QTensor, b: QTensor, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None,
        term: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        out = self.matmul.m_grouped_gemm(a, b, self.dtype, factor, bias)
        if term is not None:
            expand_into(out, *term, groups, factor)
        return out

    def k_grouped_gemm(
        self, a: QTensor, b: QTensor, groups: Groups, dtype: torch.dtype, factor: float, earlier: Tensor | None
    ) -> Tensor:
        return self.matmul.k_grouped_gemm(a, b, dtype, factor, earlier)


@dataclass(frozen=True, kw_only=True)
class Requantized(OnCodes[QTensor]):
    """The native FP4 backend. Rows are sent and saved in 4 bits, and the second quantization starts from those.

    forward: the `outputs` of the forward's operands, which may use four-over-six.
    """

    forward: Outputs

    @property
    def dgrad_weight_is_random(self) -> bool:
        return self.stochastic

    def token_form(self, gradient: bool) -> Format:
        return (self.outputs if gradient else self.forward).format

    def quantize_weight(self, weight: Tensor, save: bool) -> tuple[QTensor, QTensor | None]:
        codes = replace(self, outputs=self.forward)._by_rows(as_stack(weight), None)
        return codes, codes if save else None

    def dgrad_weight(self, saved: QTensor) -> QTensor:
        exact = self.decoded(saved)
        return self._by_columns(Columns(exact.values, None, exact.scale), noisy=True)

    def frozen_dgrad_weight(self, weight: Stored) -> QTensor:
        return self.dgrad_weight(self.frozen_weight(weight))

    def permute(self, tokens: QTensor, pairs: Pairs, gradient: bool = False) -> QTensor:
        return gather(tokens, pairs.source, pairs.groups, self.outputs).packed

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> QTensor:
        return activate_quantized(z, pairs.groups, activation, self.forward).packed

    def activate_backward(
        self, z: Operand, dh: Tensor, pairs: Pairs, activation: str
    ) -> tuple[QTensor, QTensor, DgradInputs[QTensor]]:
        outputs, seed = (self.forward, self.outputs), draw_seed(dh.device, self.stochastic)
        h, dz, d_weights = activate_backward_quantized(z, dh, pairs.groups, activation, *outputs, seed)
        return h.packed, dz.packed, DgradInputs(pairs, dz.packed, pairs.weights, d_weights)

    def wgrad_sides(self, inputs: WgradInputs[QTensor, QTensor]) -> tuple[QTensor, QTensor]:
        pairs, as_bf16 = inputs.pairs, Outputs(None, torch.bfloat16, self.outputs.format)

        def side(rows: QTensor, source: Tensor | None, gradient: bool) -> QTensor:
            exact = gather(rows, source, pairs.groups, as_bf16).operand
            assert exact.scale is not None
            factors = exact.scale * pairs.weights if gradient else exact.scale
            return self._by_columns(Columns(exact.values, pairs.groups, factors, hadamard=True), noisy=gradient)

        return side(inputs.tokens, pairs.source, inputs.down), side(inputs.hidden, None, not inputs.down)


@dataclass(frozen=True, kw_only=True)
class Nvidia(OnCodes[Tensor]):
    """NVIDIA's recipe (arXiv 2509.25149). Rows are sent and saved in bf16, and each operand is quantized from them.

    Weights have square blocks, `block_rows` high, so their transpose has the same codes.
    """

    block_rows: int

    def token_form(self, gradient: bool) -> torch.dtype:
        return self.dtype

    def quantize_weight(self, weight: Tensor, save: bool) -> tuple[QTensor, Tensor | None]:
        return self._by_rows(as_stack(weight), None, block_rows=self.block_rows), weight if save else None

    def dgrad_weight(self, saved: Tensor) -> QTensor:
        return self._by_columns(Columns(as_stack(saved).contiguous()), noisy=False, block_rows=self.block_rows)

    def frozen_dgrad_weight(self, weight: Stored) -> QTensor:
        return self.dgrad_weight(expand(*weight.tiled, self.dtype))

    def permute(self, tokens: Tensor, pairs: Pairs, gradient: bool = False) -> QTensor:
        return self._by_rows(permute(tokens, pairs.source), pairs.groups, noisy=gradient)

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> QTensor:
        return self._by_rows(activate(z, pairs.groups, activation), pairs.groups)

    def activate_backward(
        self, z: Operand, dh: Tensor, pairs: Pairs, activation: str
    ) -> tuple[Tensor, Tensor, DgradInputs[QTensor]]:
        h, dz, d_weights = activate_backward(z, dh, pairs.weights, pairs.groups, activation)
        return h, dz, DgradInputs(pairs, self._by_rows(dz, pairs.groups, noisy=True), None, d_weights)

    def wgrad_sides(self, inputs: WgradInputs[Tensor, QTensor]) -> tuple[QTensor, QTensor]:
        def side(rows: Tensor, gradient: bool) -> QTensor:
            return self._by_columns(Columns(rows, inputs.pairs.groups, hadamard=True), noisy=gradient)

        return side(permute(inputs.tokens, inputs.pairs.source), inputs.down), side(inputs.hidden, not inputs.down)
