"""A matrix of tokens, quantized or not, as fields that each have one row per token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from moedist.quant.qtensor import QTensor

Rows = TypeVar("Rows", Tensor, QTensor)


def fields_of(rows: Tensor | QTensor) -> list[Tensor]:
    """The values, or the codes, the plain scales and each row's outer scale."""
    if isinstance(rows, Tensor):
        return [rows]
    assert rows.outer == "row" and rows.outer_scale is not None
    return [rows.codes, rows.plain_scales(), rows.outer_scale]


def rows_from(fields: Sequence[Tensor], like: Rows) -> Rows:
    """The inverse of `fields_of`, for any number of rows."""
    if isinstance(like, Tensor):
        return fields[0]
    return replace(like, codes=fields[0], scales=fields[1], outer_scale=fields[2], layout="plain", groups=None)
