"""Grouped GEMMs over ragged groups of rows."""

from moedist.gemm.quantized import grouped_mm

__all__ = ["grouped_mm"]
