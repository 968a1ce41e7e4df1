"""The backend of frozen weights with unquantized activations."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moedist.experts.backends.unquantized import Unquantized
from moedist.gemm.low_rank import expand_into
from moedist.quant.groups import Groups
from moedist.quant.outputs import Operand
from moedist.router.slots import sort_indices
from moedist.w4a16.gemm import MAX_ROUTED_TOKENS, routed_gemm
from moedist.w4a16.recompute import decodes_in_registers
from moedist.w4a16.weight import Stored

MAX_DECODED_LOAD = 256  # the most pairs for an average expert, which is W4A16Linear's bound for one matrix


def are_few(pairs: int, experts: int) -> bool:
    """Whether so many pairs go through the W4A16 GEMM, in which each then counts as a token."""
    return pairs <= min(MAX_ROUTED_TOKENS, MAX_DECODED_LOAD * experts)


@dataclass(frozen=True, kw_only=True)
class OnTiles(Unquantized):
    """The forward's operand is the weight as it is stored.

    A GEMM over few pairs decodes it in registers. Any other makes a decoded copy, which it then frees.
    """

    def frozen_weight(self, weight: Stored) -> Any:
        return weight

    def m_grouped_gemm(
        self, a: Operand, b: Operand | Stored, groups: Groups, factor: Tensor | None = None, bias: Tensor | None = None,
        term: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        if isinstance(b, Stored):
            if decodes_in_registers(a.values) and are_few(groups.rows, len(groups)):
                expert = groups.group_of_rows()[:, None]
                _, bitmap, _ = sort_indices(expert, torch.empty_like(expert, dtype=torch.float32), len(groups))
                out = routed_gemm(a.values, b.tiled, bias, bitmap, 1, None if factor is None else factor[:, None])
                if term is not None:
                    expand_into(out, *term, groups, factor)
                return out
            b = super().frozen_weight(b)
        return super().m_grouped_gemm(a, b, groups, factor, bias, term)
