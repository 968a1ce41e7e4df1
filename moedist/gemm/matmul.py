"""`Matmul`: the tensor cores that multiply 4-bit operands on a device."""

import functools
import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moedist.checks import check_choice
from moedist.gemm.decoded import multiply_decoded, sum_outer_decoded
from moedist.gemm.native import multiply_codes, sum_outer_codes
from moedist.gemm.self_check import native_failure
from moedist.quant.qtensor import QTensor
from moedist.recipe import MATMULS


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA card's compute capability, and (0, 0) for anything else."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def _require(device: torch.device, met: bool, option: str, needed: str, instead: str) -> None:
    """The twins can do everything, so only a GPU is refused."""
    if device.type == "cuda" and not met:
        raise ValueError(
            f"{option} needs an NVIDIA card of compute capability {needed}, "
            f"which {torch.cuda.get_device_name(device)} is not; use {instead}"
        )


def require_fp8(device: torch.device, option: str, instead: str) -> None:
    _require(device, capability(device) >= (8, 9), option, "8.9 or later", instead)


@functools.cache
def _trusted(choice: str, format: str, layout: str, device: torch.device) -> bool:
    if (failure := native_failure(format, layout, device)) is None:
        return True
    problem = f"the {format} kernels failed their self-check on {device}: {failure}"
    if choice == "fp4":
        raise RuntimeError(f"{problem}; use matmul='auto', 'fp8' or 'bf16'")
    warnings.warn(f"{problem}; matmul='auto' decodes the operands instead", RuntimeWarning, stacklevel=2)
    return False


@dataclass(frozen=True)
class Matmul:
    """choice: the user's word. native: whether it asks for FP4 instructions. operand: what to decode to otherwise."""

    choice: str
    native: bool
    operand: torch.dtype

    @classmethod
    def on(cls, device: torch.device, choice: str, format: str, exact: bool = False) -> Self:
        """With `exact`, "auto" does not round operands to e4m3."""
        check_choice("matmul", choice, MATMULS)
        has_fp8, has_fp4 = capability(device) >= (8, 9), capability(device)[0] in (10, 12)
        if choice == "fp8":
            require_fp8(device, "matmul='fp8'", "'auto' or 'bf16'")
        if choice == "fp4" and format == "nvfp4":  # MXFP4 runs anywhere, because Triton can emulate it
            _require(device, has_fp4, "matmul='fp4' with NVFP4", "10.x or 12.x", "'auto', 'fp8' or 'bf16'")
        fp8 = choice == "fp8" or (choice != "bf16" and has_fp8 and not exact)
        return cls(
            choice, choice == "fp4" or (choice == "auto" and has_fp4), torch.float8_e4m3fn if fp8 else torch.bfloat16
        )

    def _runs_native(self, q: QTensor) -> bool:
        return self.native and _trusted(self.choice, q.format, q.layout, q.device)

    def multiply(
        self, a: QTensor, b: QTensor, dtype: torch.dtype, factor: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if self._runs_native(a):
            return multiply_codes(a, b, dtype, factor, bias)
        return multiply_decoded(a, b, self.operand, dtype, factor, bias)

    def sum_outer(self, a: QTensor, b: QTensor, dtype: torch.dtype, factor: float = 1.0) -> Tensor:
        if self._runs_native(a):
            return sum_outer_codes(a, b, dtype, factor)
        return sum_outer_decoded(a, b, self.operand, dtype, factor)
