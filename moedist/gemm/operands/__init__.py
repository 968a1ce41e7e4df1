"""Preparing a grouped GEMM's operands: copying rows into their experts' groups, decoding them, and scaling them."""
