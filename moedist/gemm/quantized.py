"""`grouped_mm` on 4-bit operands, and the choice of tensor cores for them."""

import functools

import torch
from torch import Tensor

from moedist.checks import check_choice
from moedist.gemm.grouped import multiply_rows
from moedist.quant.encoded import Outputs
from moedist.quant.gather import gather
from moedist.quant.groups import clear_tail
from moedist.quant.qtensor import QTensor
from moedist.recipe import MATMULS


@functools.cache
def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def require_fp8(device: torch.device, option: str, instead: str) -> None:
    """Raise if this GPU has no e4m3 type. The twins have one everywhere."""
    if device.type == "cuda" and not _has_fp8(device):
        raise ValueError(
            f"{option} needs an NVIDIA card of compute capability 8.9 or later, "
            f"which {torch.cuda.get_device_name(device)} is not; use {instead}"
        )


def operand_dtype(matmul: str, device: torch.device) -> torch.dtype:
    """What 4-bit operands are decoded to on this device."""
    check_choice("matmul", matmul, MATMULS)
    if matmul == "fp8":
        require_fp8(device, "matmul='fp8'", "'auto' or 'bf16'")
    return torch.float8_e4m3fn if matmul == "fp8" or (matmul == "auto" and _has_fp8(device)) else torch.bfloat16


def grouped_mm(a: QTensor, b: QTensor, *, matmul: str = "auto") -> Tensor:
    """Multiply each group of a's rows [M, K] by its matrix of b [G, N, K], transposed, to give bfloat16 [M, N].

    `a` must have been quantized with `offsets`; its rows past the last one give zeros. Not differentiable.
    """
    for name, value in (("a", a), ("b", b)):
        if not isinstance(value, QTensor):
            raise ValueError(f"{name} is a {type(value).__name__}; pass the result of moedist.quant.quantize")
    if a.groups is None:
        raise ValueError("a has no groups; quantize it with offsets=")
    if len(b.shape) != 3 or b.shape[0] != len(a.groups) or b.shape[2] != a.shape[1]:
        raise ValueError(f"b has the shape {tuple(b.shape)}; for this a it must be [{len(a.groups)}, N, {a.shape[1]}]")
    if a.device != b.device:
        raise ValueError(f"a is on {a.device} and b on {b.device}; put them on one device")
    decoded = Outputs(operand=operand_dtype(matmul, a.device))
    left, right = gather(a, None, a.groups, decoded).operand, gather(b, None, None, decoded).operand
    out = multiply_rows(left, right, a.groups, torch.bfloat16)
    clear_tail(out, a.groups)
    return out
