"""`WeightSource`: where the operands of one of the experts' two matrices come from, and where its gradient goes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Generic, Self, cast

import torch
from torch import Tensor

from moedist.experts.adapters import NO_ADAPTERS, Adapters
from moedist.experts.backends.base import Backend
from moedist.experts.backends.values import Input, WgradOperands
from moedist.quant.qtensor import Rows
from moedist.w4a16.gemm import expand
from moedist.w4a16.tiled import Tiled
from moedist.w4a16.weight import Stored


@dataclass
class SavedWeight(Generic[Rows, Input]):
    """What a backward has of one matrix: the rows that the forward saved, a frozen weight, or the dgrad's operand."""

    rows: Rows | None = None
    operand: Input | None = None
    frozen: Stored | None = None

    def dgrad_operand(self, backend: Backend[Rows, Input]) -> Input:
        """The transposed weight. The saved one is freed, so this can be called once."""
        rows, operand, frozen = self.rows, self.operand, self.frozen
        self.free()
        if frozen is not None:
            return backend.frozen_dgrad_weight(frozen)
        return backend.dgrad_weight(cast(Rows, rows)) if operand is None else operand

    def prepare(self, backend: Backend[Rows, Input]) -> None:
        """Launch now what `dgrad_operand` would launch later."""
        if self.frozen is not None:
            self.operand = self.dgrad_operand(backend)
        elif self.rows is not None:
            self.rows, self.operand = backend.ready_for_dgrad(self.rows)

    def free(self) -> None:
        self.rows = self.operand = self.frozen = None

    def gradient(
        self, backend: Backend[Rows, Input], operands: WgradOperands[Input], dtype: torch.dtype, factor: float
    ) -> Tensor:
        """The weight's gradient [G, N, K], for autograd."""
        return backend.wgrad(operands, dtype, factor)


@dataclass(frozen=True)
class SavedWeights(Generic[Rows, Input]):
    """What the backward needs of the parameters."""

    up: SavedWeight[Rows, Input]
    down: SavedWeight[Rows, Input]
    down_bias: Tensor | None
    adapters: Adapters = NO_ADAPTERS


class WeightSource(ABC, Generic[Rows, Input]):
    """Gives one matrix's operands to the passes. It is a value that only holds tensors, so a stage can take it."""

    @abstractmethod
    def forward_operand(self, backend: Backend[Rows, Input], backward: bool) -> tuple[Input, SavedWeight[Rows, Input]]:
        """The weight as the forward's operand, and what to save of it, which is nothing without a `backward`."""


@dataclass(frozen=True)
class Master(WeightSource[Rows, Input]):
    """The parameter itself, which each forward quantizes anew."""

    weight: Tensor

    def forward_operand(self, backend: Backend[Rows, Input], backward: bool) -> tuple[Input, SavedWeight[Rows, Input]]:
        operand, rows = backend.quantize_weight(self.weight, backward)
        return operand, SavedWeight(rows)


@dataclass(frozen=True)
class Cached(WeightSource[Rows, Input]):
    """Operands that are made already: for all chunks of a forward, or by a `WeightCache` for several forwards."""

    operand: Input
    saved: SavedWeight[Rows, Input]

    @classmethod
    def of(cls, weight: Tensor, backend: Backend[Rows, Input], backward: bool) -> Self:
        operand, rows = backend.quantize_weight(backend.shared_weight(weight), backward)
        saved: SavedWeight[Rows, Input] = SavedWeight(rows)
        if backward and not backend.for_backward.dgrad_weight_is_random:
            saved = SavedWeight(operand=saved.dgrad_operand(backend.for_backward))
        return cls(operand, saved)

    def forward_operand(self, backend: Backend[Rows, Input], backward: bool) -> tuple[Input, SavedWeight[Rows, Input]]:
        return self.operand, replace(self.saved) if backward else SavedWeight()


@dataclass(frozen=True)
class Frozen(WeightSource[Rows, Input]):
    """4-bit weights without a master, which are decoded for each GEMM. Nothing decoded is saved."""

    weight: Stored

    def forward_operand(self, backend: Backend[Rows, Input], backward: bool) -> tuple[Input, SavedWeight[Rows, Input]]:
        return backend.frozen_weight(self.weight), SavedWeight(frozen=self.weight if backward else None)


@dataclass(frozen=True)
class Expanded(WeightSource[Rows, Input]):
    """Frozen weights that are expanded once for a forward and a backward that follows at once."""

    weight: Tiled

    def forward_operand(self, backend: Backend[Rows, Input], backward: bool) -> tuple[Input, SavedWeight[Rows, Input]]:
        operand, rows = backend.quantize_weight(expand(*self.weight, backend.dtype), backward)
        return operand, SavedWeight(rows)
