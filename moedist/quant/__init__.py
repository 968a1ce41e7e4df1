"""Quantization to NVFP4 and MXFP4, and the layouts of their block scales."""

from moedist.quant.qtensor import QTensor
from moedist.quant.quantizer import quantize

__all__ = ["QTensor", "quantize"]
