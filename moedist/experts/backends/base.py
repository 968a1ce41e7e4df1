"""`Backend`: the five GEMM steps of an expert MLP, and the smaller operations that a subclass gives them.

dgrad is the gradient of a GEMM's input, and wgrad that of its weight. A backend that fuses a permutation or the
activation into a GEMM overrides the whole step.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from moedist.comm.transport import Arrival
from moedist.comm.wire import Rows
from moedist.experts.activation import unfused
from moedist.experts.activation.plain import narrow
from moedist.experts.activation.unfused import Activation
from moedist.experts.backends.values import (
    ChunkGradients,
    DgradInputs,
    Input,
    Pairs,
    SavedChunk,
    WgradInputs,
    WgradOperands,
)
from moedist.experts.bias import bias_backward
from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.quant.formats import Format
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand, Outputs
from moedist.quant.qtensor import QTensor
from moedist.quant.rows import quantize_rows
from moedist.runtime.stage import stage


@dataclass(frozen=True, kw_only=True)
class Backend(ABC, Generic[Rows, Input]):
    """How one recipe is computed on one device. It holds no tensors, and is the description of its stages.

    narrow: whether the pre-activation is saved in 8 bits.
    dtype: that of the GEMMs' results.
    backward_backend: another backend that runs the backward, from what this one saves.
    """

    activation: Activation
    narrow: bool = False
    dtype: torch.dtype = torch.bfloat16
    backward_backend: "Backend[Rows, Any] | None" = None

    @property
    def for_backward(self) -> "Backend[Rows, Input]":
        return self.backward_backend or self

    @property
    def dgrad_weight_is_random(self) -> bool:
        """Whether each backward must round the weights anew, and so cannot share their operand with another."""
        return False

    # The steps.

    @stage("up GEMM")
    def up_forward(
        self, arrival: Arrival[Rows], weight: Input, bias: Tensor | None, experts: range, backward: bool
    ) -> tuple[Input, SavedChunk[Rows]]:
        """h = activation(x · W₁ᵀ + bias) for each pair of these `experts`."""
        pairs = Pairs.of(arrival.routing, experts, arrival.pairs)
        z = self.m_grouped_gemm(self.permute(arrival.rows, pairs), weight, pairs.groups, None, bias)
        if isinstance(self.activation, str):
            h = self.activate(z, pairs, self.activation)
        else:
            h = self.activate(unfused.forward(self.activation, z), pairs, unfused.IDENTITY)
        saved_z = narrow(z, pairs.groups) if self.narrow and backward else Operand(z)
        return h, SavedChunk(arrival.rows, saved_z, pairs, None if arrival.from_ranks is None else arrival)

    @stage("down GEMM")
    def down_forward(self, h: Input, weight: Input, bias: Tensor | None, pairs: Pairs) -> Tensor:
        """w · (h · W₂ᵀ + bias) for each pair, with w its routing weight."""
        return self.m_grouped_gemm(h, weight, pairs.groups, pairs.weights, bias)

    @stage("down GEMM's input gradient", random=True)
    def down_dgrad(
        self, dy: Rows, weight: Input, chunk: SavedChunk[Rows], down_bias: Tensor | None, up_bias: bool, mean: float
    ) -> ChunkGradients[Rows, Input]:
        """dh = dy · W₂, and the activation's backward.

        It also sums the biases' gradients, times `mean`: the up one's if `up_bias`, and the down one's if there is
        one, since even a frozen down bias adds to the routing weights' gradient.
        """
        pairs, groups, d_up_bias, d_down_bias = chunk.pairs, chunk.pairs.groups, None, None
        d_out = self.permute(dy, pairs, gradient=True)
        h, dz, got = self._through_activation(chunk.z, self.m_grouped_gemm(d_out, weight, groups), pairs)
        if down_bias is not None:
            d_down_bias = bias_backward(self.decoded(d_out), groups, pairs.weights, mean, down_bias, got.d_weights)
        if up_bias:
            d_up_bias = bias_backward(self.decoded(got.dz), groups, got.dz_factor, mean, None, None)
        up: WgradInputs[Rows, Input] = WgradInputs(chunk.tokens, dz, pairs, chunk.arrival, down=False)
        down = WgradInputs(dy, h, pairs, chunk.arrival, down=True, permuted=d_out)
        return ChunkGradients(got, up, down, d_up_bias, d_down_bias)

    @stage("up GEMM's input gradient")
    def up_dgrad(self, inputs: DgradInputs[Input], weight: Input) -> Tensor:
        """dx = w · dz · W₁ for each pair."""
        return self.m_grouped_gemm(inputs.dz, weight, inputs.pairs.groups, inputs.dz_factor)

    @stage("weight gradients")
    def wgrad(self, operands: WgradOperands[Input], dtype: torch.dtype, factor: float) -> Tensor:
        """dW = `factor` · d_outputsᵀ · inputs, summed over each expert's pairs."""
        return self.k_grouped_gemm(operands.d_outputs, operands.inputs, operands.groups, dtype, factor)

    @stage("weight gradients", random=True)
    def wgrad_operands(self, inputs: WgradInputs[Rows, Input]) -> WgradOperands[Input]:
        """The operands of `wgrad`. They are made first, so that the rows can be freed before its result exists."""
        tokens, hidden = self.wgrad_sides(inputs)
        return WgradOperands(*((tokens, hidden) if inputs.down else (hidden, tokens)), inputs.pairs.groups)

    def _through_activation(self, z: Operand, dh: Tensor, pairs: Pairs) -> tuple[Rows, Rows, DgradInputs[Input]]:
        if isinstance(self.activation, str):
            return self.activate_backward(z, dh, pairs, self.activation)
        h, dz = unfused.backward(self.activation, z, dh)
        h_rows, _, of_h = self.activate_backward(Operand(h), dh, pairs, unfused.IDENTITY)
        _, dz_rows, of_dz = self.activate_backward(Operand(dz), dz, pairs, unfused.IDENTITY)
        return h_rows, dz_rows, replace(of_dz, d_weights=of_h.d_weights)

    # What a subclass gives.

    @abstractmethod
    def quantize_tokens(self, x: Tensor, gradient: bool) -> Rows:
        """The tokens, or with `gradient` the output's gradients, in the form in which they are sent and saved."""

    @abstractmethod
    def quantize_weight(self, weight: Tensor, save: bool) -> tuple[Input, Rows | None]:
        """A weight's operand for the forward, and with `save`, the form from which `dgrad_weight` starts."""

    @abstractmethod
    def dgrad_weight(self, saved: Rows) -> Input:
        """The transposed weight, as the operand of a dgrad."""

    @abstractmethod
    def permute(self, tokens: Rows, pairs: Pairs, gradient: bool = False) -> Input:
        """Each pair's token, as a GEMM's operand."""

    @abstractmethod
    def activate(self, z: Tensor, pairs: Pairs, activation: str) -> Input:
        """The activation of this name, applied to z, as a GEMM's operand."""

    @abstractmethod
    def activate_backward(
        self, z: Operand, dh: Tensor, pairs: Pairs, activation: str
    ) -> tuple[Rows, Rows, DgradInputs[Input]]:
        """h again, dz, and the inputs of `up_dgrad`, from z as it was saved and dh without the routing weights."""

    @abstractmethod
    def wgrad_sides(self, inputs: WgradInputs[Rows, Input]) -> tuple[Input, Input]:
        """`inputs.tokens` and `inputs.hidden` as the operands of a GEMM that sums over pairs."""

    @abstractmethod
    def decoded(self, operand: Input) -> Operand:
        """An operand's values, for the sums that give a bias's gradient."""

    @abstractmethod
    def m_grouped_gemm(
        self, a: Input, b: Input, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """The function of this name in gemm/grouped.py, on this backend's operands."""

    @abstractmethod
    def k_grouped_gemm(self, a: Input, b: Input, groups: Groups, dtype: torch.dtype, factor: float) -> Tensor:
        """The function of this name in gemm/grouped.py, on this backend's operands."""


@dataclass(frozen=True, kw_only=True)
class OnValues(Backend[Rows, Operand]):
    """A backend whose GEMMs read plain values, with at most a scale per row or per expert."""

    def decoded(self, operand: Operand) -> Operand:
        return operand

    def m_grouped_gemm(
        self, a: Operand, b: Operand, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return m_grouped_gemm(a, b, groups, self.dtype, factor, bias)

    def k_grouped_gemm(self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, factor: float) -> Tensor:
        return k_grouped_gemm(a, b, groups, dtype, factor)


def quantized_tokens(x: Tensor, format: Format, stochastic: bool) -> QTensor:
    """`quantize_tokens` for the backends that send quantized rows: plain block scales, and an outer scale per row."""
    return (_stochastic_rows if stochastic and format.is_fp4 else _nearest_rows)(x, format)


@stage("quantize tokens")
def _nearest_rows(x: Tensor, format: Format) -> QTensor:
    return quantize_rows(x.contiguous(), Outputs("plain", None, format)).packed


@stage("quantize tokens", random=True)
def _stochastic_rows(x: Tensor, format: Format) -> QTensor:
    return quantize_rows(x.contiguous(), Outputs("plain", None, format), seed=draw_seed(x.device, True)).packed
