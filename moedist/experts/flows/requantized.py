"""The flows whose GEMMs read only codes and laid-out scales, as FP4 tensor cores do.

Blocks must lie along a GEMM's sum, so the backward quantizes again along the other axis.
"""

from abc import ABC
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moedist.comm.permute import gather_pairs
from moedist.experts.activation import activate, activate_backward
from moedist.experts.activation_fp4 import activate_backward_fp4, activate_fp4
from moedist.experts.flows.base import Flow, Hidden, Pairs
from moedist.experts.weights import as_stack
from moedist.gemm.decoded import decode_rows
from moedist.gemm.matmul import Matmul
from moedist.quant.columns import Columns, columns_amax, encode_columns
from moedist.quant.encode import amax_per_group, encode
from moedist.quant.encoded import Encoded, Operand, Outputs
from moedist.quant.gather import gather
from moedist.quant.groups import Groups
from moedist.quant.noise import draw_seed
from moedist.quant.outer import Outer
from moedist.quant.qtensor import QTensor


@dataclass(frozen=True)
class _OnCodes(Flow, ABC):
    """`outputs` has the format and the scales' layout."""

    outputs: Outputs
    matmul: Matmul
    stochastic: bool
    dtype: torch.dtype = torch.bfloat16

    def _by_rows(self, x: Tensor, groups: Groups | None, noisy: bool = False, block_rows: int = 1) -> QTensor:
        """With an outer scale per expert."""
        format, x = self.outputs.format, x.contiguous()
        outer = Outer() if format == "mxfp4" else Outer.of(amax_per_group(x, groups), format)
        return encode(x, self.outputs, groups, outer, draw_seed(x.device, noisy and self.stochastic), block_rows).packed

    def _by_columns(self, values: Columns, noisy: bool, block_rows: int = 1) -> QTensor:
        format = self.outputs.format
        outer = Outer() if format == "mxfp4" else Outer.of(columns_amax(values), format)
        return encode_columns(
            values, self.outputs, outer, draw_seed(values.device, noisy and self.stochastic), block_rows
        )

    def decoded(self, operand: QTensor) -> Operand:
        return decode_rows(operand, torch.bfloat16)

    def multiply(
        self, a: QTensor, b: QTensor, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return self.matmul.multiply(a, b, self.dtype, factor, bias)

    def sum_outer(self, a: QTensor, b: QTensor, groups: Groups, dtype: torch.dtype, factor: float) -> Tensor:
        return self.matmul.sum_outer(a, b, dtype, factor)


@dataclass(frozen=True)
class Requantized(_OnCodes):
    """Rows are 4-bit, with an outer scale each. The backward's second quantization starts from their values."""

    def encode_tokens(self, x: Tensor, gradient: bool = False) -> QTensor:
        seed = draw_seed(x.device, gradient and self.stochastic)
        return encode(x.contiguous(), Outputs("plain", None, self.outputs.format), seed=seed).packed

    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[QTensor, QTensor | None]:
        codes = self._by_rows(as_stack(weight), None)
        return codes, codes if keep else None

    def blank_weight(self, shape: torch.Size, like: Tensor) -> QTensor:
        """Empty tensors, shaped as what `encode_weight` keeps."""
        outer = (
            (None, None) if self.outputs.format == "mxfp4" else ("group", like.new_empty(shape[0], dtype=torch.float32))
        )
        return Encoded.empty(shape, like, self.outputs, None, *outer).packed

    def transposed_weight(self, kept: QTensor) -> QTensor:
        exact = self.decoded(kept)
        return self._by_columns(Columns(exact.values, None, exact.scale), noisy=True)

    def reusable(self, kept: QTensor) -> Any:
        """Each backward draws its own rounding."""
        return kept if self.stochastic else super().reusable(kept)

    def gather(self, tokens: QTensor, pairs: Pairs, gradient: bool = False) -> QTensor:
        return gather(tokens, pairs.source, pairs.groups, self.outputs).packed

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> QTensor:
        return activate_fp4(z, pairs.groups, activation, self.outputs).packed

    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden:
        seed = draw_seed(dh.device, self.stochastic)
        h, dz, d_weights = activate_backward_fp4(z, dh, pairs.groups, activation, self.outputs, self.outputs, seed)
        return Hidden(h.packed, dz.packed, dz.packed, pairs.weights, d_weights)

    def outer_sides(
        self, tokens: QTensor, hidden: QTensor, pairs: Pairs, down: bool, gathered: QTensor | None = None
    ) -> tuple[QTensor, QTensor]:
        def side(rows: QTensor, source: Tensor | None, gradient: bool) -> QTensor:
            exact = gather(rows, source, pairs.groups, Outputs(None, torch.bfloat16, rows.format)).operand
            assert exact.scale is not None
            factors = exact.scale * pairs.weights if gradient else exact.scale
            return self._by_columns(Columns(exact.values, pairs.groups, factors, hadamard=True), noisy=gradient)

        return side(tokens, pairs.source, down), side(hidden, None, not down)


@dataclass(frozen=True)
class Nvidia(_OnCodes):
    """NVIDIA's recipe (arXiv 2509.25149). Rows are bf16, and each operand comes from unquantized values.

    Weights have square blocks, `block_rows` high, so their transpose has the same codes.
    """

    block_rows: int = field(kw_only=True)

    def encode_tokens(self, x: Tensor, gradient: bool = False) -> Tensor:
        return x.to(self.dtype).contiguous()

    def encode_weight(self, weight: Tensor, keep: bool) -> tuple[QTensor, Tensor | None]:
        return self._by_rows(as_stack(weight), None, block_rows=self.block_rows), weight if keep else None

    def transposed_weight(self, kept: Tensor) -> QTensor:
        return self._by_columns(Columns(as_stack(kept).contiguous()), noisy=False, block_rows=self.block_rows)

    def gather(self, tokens: Tensor, pairs: Pairs, gradient: bool = False) -> QTensor:
        return self._by_rows(gather_pairs(tokens, pairs.source), pairs.groups, noisy=gradient)

    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> QTensor:
        return self._by_rows(activate(z, pairs.groups, activation), pairs.groups)

    def activate_backward(self, z: Operand, dh: Tensor, pairs: Pairs, activation: str) -> Hidden:
        h, dz, d_weights = activate_backward(z, dh, pairs.weights, pairs.groups, activation)
        return Hidden(h, dz, self._by_rows(dz, pairs.groups, noisy=True), None, d_weights)

    def outer_sides(
        self, tokens: Tensor, hidden: Tensor, pairs: Pairs, down: bool, gathered: QTensor | None = None
    ) -> tuple[QTensor, QTensor]:
        def side(rows: Tensor, gradient: bool) -> QTensor:
            return self._by_columns(Columns(rows, pairs.groups, hadamard=True), noisy=gradient)

        return side(gather_pairs(tokens, pairs.source), down), side(hidden, not down)
