"""The GEMMs of block_scaled.py without FP4 instructions: each operand is decoded once, before a plain GEMM."""

from dataclasses import replace

import torch
from torch import Tensor

from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.gemm.operands.gather import gather
from moedist.quant.columns import decode_columns
from moedist.quant.formats.arithmetic import range_scales
from moedist.quant.outputs import Operand, Outputs
from moedist.quant.qtensor import QTensor, per_column


def _in_range(q: QTensor, operand: torch.dtype) -> QTensor:
    """Give MXFP4 an outer scale that fits it into e4m3's range: per row, or per group if the groups split the sum."""
    if q.outer_scale is not None or operand != torch.float8_e4m3fn:
        return q
    scales = q.plain_scales()
    if q.column_groups is None:
        return replace(q, outer="row", outer_scale=range_scales(scales.amax(-1))[1])
    ends = q.column_groups.ends
    group = per_column(torch.arange(len(ends), device=q.device), ends // q.number_format.block, scales.shape[1], 0)
    largest = ends.new_zeros(len(ends)).scatter_reduce(0, group, scales.amax(0).int(), "amax")
    return replace(q, outer="group", outer_scale=range_scales(largest)[1])


def decode_rows(q: QTensor, operand: torch.dtype) -> Operand:
    """Decode rows in groups, or a stack, to a GEMM operand with a scale per row."""
    return gather(_in_range(q, operand), None, q.groups, Outputs(None, operand, q.number_format)).operand


def m_grouped_gemm_decoded(
    a: QTensor, b: QTensor, operand: torch.dtype, dtype: torch.dtype, factor: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    assert a.groups is not None
    return m_grouped_gemm(decode_rows(a, operand), decode_rows(b, operand), a.groups, dtype, factor, bias)


def k_grouped_gemm_decoded(
    a: QTensor, b: QTensor, operand: torch.dtype, dtype: torch.dtype, factor: float = 1.0,
    earlier: Tensor | None = None,
) -> Tensor:  # fmt: skip
    assert a.column_groups is not None
    left, right = (decode_columns(_in_range(q, operand), operand) for q in (a, b))
    return k_grouped_gemm(left, right, a.column_groups.rows, dtype, factor, earlier)
