"""Grouped GEMMs over ragged groups of rows, and the permuting and decoding that prepare their operands."""

from moedist.gemm.for_torch import scaled_grouped_mm_arguments
from moedist.gemm.quantized import grouped_mm

__all__ = ["grouped_mm", "scaled_grouped_mm_arguments"]
