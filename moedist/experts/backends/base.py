"""`Backend`: the five GEMM steps of an expert MLP, and the smaller operations that a subclass gives them.

dgrad is the gradient of a GEMM's input, and wgrad that of its weight. A backend that fuses a permutation or the
activation into a GEMM overrides the whole step.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from moedist.experts.activation import unfused
from moedist.experts.activation.plain import narrow
from moedist.experts.activation.unfused import Activation
from moedist.experts.adapters import LowRank, a_gradient, b_gradient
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
from moedist.gemm.decoding import decode_rows
from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.quant.formats import Format
from moedist.quant.formats.rounding import draw_seed
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand, Outputs
from moedist.quant.qtensor import Rows
from moedist.quant.rows import quantize_rows
from moedist.runtime.profiling import profile_range
from moedist.w4a16.weight import Stored


@dataclass(frozen=True, kw_only=True)
class Backend(ABC, Generic[Rows, Input]):
    """How one recipe is computed on one device. It holds no tensors, so a stage can take it as a constant.

    narrow: whether the pre-activation is saved in 8 bits.
    dtype: that of the GEMMs' results.
    stochastic: whether 4-bit gradients are rounded stochastically.
    backward_backend: another backend that runs the backward, from what this one saves.
    """

    activation: Activation
    narrow: bool = False
    dtype: torch.dtype = torch.bfloat16
    stochastic: bool = False
    backward_backend: "Backend[Rows, Any] | None" = None
    wgrad_reads_permuted: ClassVar[bool] = False  # whether `wgrad_sides` can use the operand that the dgrad has read

    @property
    def for_backward(self) -> "Backend[Rows, Input]":
        return self.backward_backend or self

    @property
    def dgrad_weight_is_random(self) -> bool:
        """Whether each backward must round the weights anew, and so cannot share their operand with another."""
        return False

    def token_seed(self, device: torch.device, gradient: bool) -> Tensor | None:
        """Draw a seed if the tokens, or with `gradient` the output's gradients, are rounded stochastically."""
        form = self.token_form(gradient)
        return draw_seed(device, gradient and self.stochastic and isinstance(form, Format) and form.is_fp4)

    @profile_range("quantize tokens")
    def quantize_tokens(self, x: Tensor, gradient: bool) -> Any:
        """x as `Rows` of `token_form`. Quantized ones have plain block scales, and an outer scale per row."""
        form = self.token_form(gradient)
        if not isinstance(form, Format):
            return x.to(form).contiguous()
        return quantize_rows(
            x.contiguous(), Outputs("plain", None, form), seed=self.token_seed(x.device, gradient)
        ).packed

    def shared_weight(self, weight: Tensor) -> Tensor:
        """The weight after the work that its two operands have in common, for a caller that keeps both."""
        return weight

    def ready_for_dgrad(self, saved: Rows) -> tuple[Rows | None, Input | None]:
        """Do the work of `dgrad_weight` now. It gives the operand, or rows of which the operand is only a view."""
        return None, self.dgrad_weight(saved)

    # The steps.

    @profile_range("up GEMM")
    def up_forward(
        self, tokens: Rows, weight: Input, bias: Tensor | None, term: LowRank | None, pairs: Pairs, backward: bool
    ) -> tuple[Input, SavedChunk[Rows]]:
        """h = activation(x · W₁ᵀ + bias + an adapter's `term`) for each pair."""
        z, shrunk = self._product(self.permute(tokens, pairs), weight, term, pairs.groups, None, bias)
        if isinstance(self.activation, str):
            h = self.activate(z, pairs, self.activation)
        else:
            h = self.activate(unfused.forward(self.activation, z, pairs.groups), pairs, unfused.IDENTITY)
        saved_z = narrow(z, pairs.groups) if self.narrow and backward else Operand(z)
        return h, SavedChunk(tokens, saved_z, pairs, shrunk)

    @profile_range("down GEMM")
    def down_forward(
        self, h: Input, weight: Input, bias: Tensor | None, term: LowRank | None, chunk: SavedChunk[Rows]
    ) -> tuple[Tensor, SavedChunk[Rows]]:
        """w · (h · W₂ᵀ + bias + `term`) for each pair, with w its routing weight."""
        out, shrunk = self._product(h, weight, term, chunk.pairs.groups, chunk.pairs.weights, bias)
        return out, replace(chunk, down_shrunk=shrunk)

    @profile_range("down GEMM's input gradient")
    def down_dgrad(
        self, dy: Rows, weight: Input, chunk: SavedChunk[Rows], down_bias: Tensor | None, term: LowRank | None,
        up_bias: bool, mean: float,
    ) -> tuple[DgradInputs[Input], ChunkGradients[Rows, Input]]:  # fmt: skip
        """dh = dy · W₂, and the activation's backward.

        It also sums the gradients of the down `term` and of the biases, times `mean`: the up bias's if `up_bias`, and
        the down one's if there is one, since even a frozen down bias adds to the routing weights' gradient.
        """
        pairs, groups, d_up_bias, d_down_bias = chunk.pairs, chunk.pairs.groups, None, None
        d_out = self.permute(dy, pairs, gradient=True)
        dh, d_shrunk = self._product(d_out, weight, term and term.transposed, groups)
        h, dz, got = self._through_activation(chunk.z, dh, pairs)
        del dh
        if down_bias is not None:
            d_down_bias = bias_backward(self.decoded(d_out), groups, pairs.weights, mean, down_bias, got.d_weights)
        if up_bias:
            d_up_bias = bias_backward(self.decoded(got.dz), groups, got.dz_factor, mean, None, None)
        up: WgradInputs[Rows, Input] = WgradInputs(chunk.tokens, dz, pairs, down=False)
        down = WgradInputs(dy, h, pairs, down=True, permuted=d_out if self.wgrad_reads_permuted else None)
        rest = ChunkGradients(up, down, d_up_bias, d_down_bias)
        if d_shrunk is None or chunk.down_shrunk is None:
            return got, rest
        d_a = a_gradient(self.values_of(h), d_shrunk, groups, got.dz_factor, mean)
        d_b = b_gradient(self.decoded(d_out), chunk.down_shrunk, groups, pairs.weights, mean)
        return got, replace(rest, d_down_term=(d_a, d_b))

    @profile_range("up GEMM's input gradient")
    def up_dgrad(self, inputs: DgradInputs[Input], weight: Input, term: LowRank | None) -> tuple[Tensor, Tensor | None]:
        """dx = w · dz · W₁ for each pair, and dz in the rank of an adapter's `term`."""
        return self._product(inputs.dz, weight, term and term.transposed, inputs.pairs.groups, inputs.dz_factor)

    @profile_range("weight gradients")
    def up_term_gradients(
        self,
        inputs: DgradInputs[Input],
        term: LowRank,
        tokens: Rows,
        shrunk: Tensor,
        d_shrunk: Tensor | None,
        mean: float,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the up adapter's A and B, times `mean`. `d_shrunk` is `up_dgrad`'s, if that has run."""
        dz, groups, factor = self.decoded(inputs.dz), inputs.pairs.groups, inputs.dz_factor
        d_shrunk = term.transposed.shrunk(dz, groups) if d_shrunk is None else d_shrunk
        d_a = a_gradient(self.decoded(self.permute(tokens, inputs.pairs)), d_shrunk, groups, factor, mean)
        return d_a, b_gradient(dz, shrunk, groups, factor, mean)

    @profile_range("weight gradients")
    def wgrad(
        self, operands: WgradOperands[Input], dtype: torch.dtype, factor: float, earlier: Tensor | None = None
    ) -> Tensor:
        """dW = `factor` · d_outputsᵀ · inputs, summed over each expert's pairs, plus an `earlier` float32 sum."""
        return self.k_grouped_gemm(operands.d_outputs, operands.inputs, operands.groups, dtype, factor, earlier)

    @profile_range("weight gradients")
    def wgrad_operands(self, inputs: WgradInputs[Rows, Input]) -> WgradOperands[Input]:
        """The operands of `wgrad`. They are made first, so that the rows can be freed before its result exists."""
        tokens, hidden = self.wgrad_sides(inputs)
        return WgradOperands(*((tokens, hidden) if inputs.down else (hidden, tokens)), inputs.pairs.groups)

    def _product(
        self, x: Input, weight: Input, term: LowRank | None, groups: Groups, factor: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """`m_grouped_gemm` plus an adapter's term, and that term's `shrunk`."""
        if term is None:
            return self.m_grouped_gemm(x, weight, groups, factor, bias), None
        shrunk = term.shrunk(self.decoded(x), groups)
        return self.m_grouped_gemm(x, weight, groups, factor, bias, (shrunk, term.b)), shrunk

    def _through_activation(self, z: Operand, dh: Tensor, pairs: Pairs) -> tuple[Rows, Rows, DgradInputs[Input]]:
        if isinstance(self.activation, str):
            return self.activate_backward(z, dh, pairs, self.activation)
        h, dz = unfused.backward(self.activation, z, dh)
        h_rows, _, of_h = self.activate_backward(Operand(h), dh, pairs, unfused.IDENTITY)
        _, dz_rows, of_dz = self.activate_backward(Operand(dz), dz, pairs, unfused.IDENTITY)
        return h_rows, dz_rows, replace(of_dz, d_weights=of_h.d_weights)

    # What a subclass gives.

    @abstractmethod
    def token_form(self, gradient: bool) -> Format | torch.dtype:
        """The format or dtype in which the tokens, or with `gradient` the output's gradients, are sent and saved."""

    @abstractmethod
    def quantize_weight(self, weight: Tensor, save: bool) -> tuple[Input, Rows | None]:
        """A weight's operand for the forward, and with `save`, the form from which `dgrad_weight` starts."""

    @abstractmethod
    def dgrad_weight(self, saved: Rows) -> Input:
        """The transposed weight, as the operand of a dgrad."""

    @abstractmethod
    def frozen_weight(self, weight: Stored) -> Input:
        """A frozen weight's operand for the forward. Its codes are not rounded again."""

    @abstractmethod
    def frozen_dgrad_weight(self, weight: Stored) -> Input:
        """`dgrad_weight` for a frozen weight."""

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
        """An operand's values, for biases and adapters."""

    def values_of(self, hidden: Rows) -> Operand:
        """The values of h, from the form in which `activate_backward` gives it."""
        return Operand(hidden) if isinstance(hidden, Tensor) else decode_rows(hidden, torch.bfloat16)

    @abstractmethod
    def m_grouped_gemm(
        self, a: Input, b: Input, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None,
        term: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        """The function of this name in gemm/grouped.py, on this backend's operands."""

    @abstractmethod
    def k_grouped_gemm(
        self, a: Input, b: Input, groups: Groups, dtype: torch.dtype, factor: float, earlier: Tensor | None
    ) -> Tensor:
        """The function of this name in gemm/grouped.py, on this backend's operands."""


@dataclass(frozen=True, kw_only=True)
class OnValues(Backend[Rows, Operand]):
    """A backend whose GEMMs read plain values, with at most a scale per row or per expert."""

    def decoded(self, operand: Operand) -> Operand:
        return operand

    def m_grouped_gemm(
        self, a: Operand, b: Operand, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None,
        term: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        return m_grouped_gemm(a, b, groups, self.dtype, factor, bias, term)

    def k_grouped_gemm(
        self, a: Operand, b: Operand, groups: Groups, dtype: torch.dtype, factor: float, earlier: Tensor | None
    ) -> Tensor:
        return k_grouped_gemm(a, b, groups, dtype, factor, earlier)
