"""NVFP4 and MXFP4: quantization, scale layouts, and the decoding of 4-bit rows into GEMM operands."""

from moedist.quant.qtensor import QTensor
from moedist.quant.quantizer import quantize

__all__ = ["QTensor", "quantize"]
