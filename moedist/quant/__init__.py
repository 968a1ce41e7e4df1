"""Quantization to NVFP4, MXFP4 and FP8, and the layouts of their block scales."""

from moedist.quant.qtensor import QTensor
from moedist.quant.quantizer import quantize

__all__ = ["QTensor", "quantize"]
