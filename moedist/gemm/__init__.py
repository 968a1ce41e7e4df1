"""Grouped GEMMs over ragged groups of rows, and the choice of tensor cores for them.

operands/ has the permuting and decoding that prepare what they read.
"""

from moedist.gemm.for_torch import scaled_grouped_mm_arguments
from moedist.gemm.quantized import grouped_mm

__all__ = ["grouped_mm", "scaled_grouped_mm_arguments"]
