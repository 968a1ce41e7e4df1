"""`Matmul`: the tensor cores that multiply 4-bit operands on a device."""

import functools
import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moedist.gemm.block_scaled import k_grouped_gemm_fp4, m_grouped_gemm_fp4
from moedist.gemm.decoding import k_grouped_gemm_decoded, m_grouped_gemm_decoded
from moedist.gemm.self_check import native_failure
from moedist.quant.formats import Format
from moedist.quant.qtensor import QTensor
from moedist.recipe import MATMULS
from moedist.runtime import gpu
from moedist.runtime.checks import check_choice
from moedist.runtime.kernels.triton_support import narrow_obstacle


def _require(device: torch.device, met: bool, option: str, needed: str, instead: str) -> None:
    """Raise if a GPU does not meet the requirement. Other devices run the references, which support everything."""
    if device.type == "cuda" and not met:
        raise ValueError(
            f"{option} needs an NVIDIA GPU of compute capability {needed}, "
            f"which {gpu.describe(device).name} is not; use {instead}"
        )


def require_fp8(device: torch.device, option: str, instead: str) -> None:
    _require(device, gpu.describe(device).has_fp8, option, "8.9 or later", instead)


@functools.cache
def _warn_of_decoding(problem: str) -> None:
    warnings.warn(f"{problem}; matmul='auto' decodes the operands instead", RuntimeWarning, stacklevel=2)


@functools.cache
def _trusted(choice: str, format: Format, layout: str, device: torch.device) -> bool:
    if (failure := native_failure(format, layout, device)) is None:
        return True
    problem = f"the {format.name} kernels failed their self-check on {device}: {failure}"
    if choice == "fp4":
        raise RuntimeError(f"{problem}; use matmul='auto', 'fp8' or 'bf16'")
    _warn_of_decoding(problem)
    return False


@dataclass(frozen=True)
class Matmul:
    """A recipe's `matmul` option, resolved for one device.

    choice: the word that the user gave.
    native: whether the GEMMs read codes with FP4 instructions.
    operand: the dtype to which codes are decoded otherwise.
    """

    choice: str
    native: bool
    operand: torch.dtype

    @classmethod
    def on(cls, device: torch.device, choice: str, format: Format | None, exact: bool = False) -> Self:
        """Resolve `choice` for `device`. `format` is the 4-bit format that all operands share, if there is one.

        With `exact`, "auto" does not round operands to e4m3.
        """
        check_choice("matmul", choice, MATMULS)
        found = gpu.describe(device)
        has_fp8, has_fp4 = found.has_fp8, found.has_fp4 and format is not None
        obstacle = narrow_obstacle(found.capability) if has_fp4 else None
        if choice == "fp8":
            require_fp8(device, "matmul='fp8'", "'auto' or 'bf16'")
        if choice == "fp4" and format and not format.power_of_two_scales:  # Triton can emulate MXFP4 anywhere
            _require(device, has_fp4, "matmul='fp4' with NVFP4", "10.x or 12.x", "'auto', 'fp8' or 'bf16'")
            if obstacle:
                raise ValueError(f"matmul='fp4' with NVFP4: {obstacle}; upgrade it, or use 'auto', 'fp8' or 'bf16'")
        if choice == "auto" and obstacle:
            _warn_of_decoding(obstacle)
        native = choice == "fp4" or (choice == "auto" and has_fp4 and not obstacle)
        fp8 = choice == "fp8" or (choice != "bf16" and has_fp8 and not exact)
        return cls(choice, native, torch.float8_e4m3fn if fp8 else torch.bfloat16)

    def _runs_native(self, q: QTensor) -> bool:
        return self.native and _trusted(self.choice, q.number_format, q.layout, q.device)

    def m_grouped_gemm(
        self, a: QTensor, b: QTensor, dtype: torch.dtype, factor: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if self._runs_native(a):
            return m_grouped_gemm_fp4(a, b, dtype, factor, bias)
        return m_grouped_gemm_decoded(a, b, self.operand, dtype, factor, bias)

    def k_grouped_gemm(
        self, a: QTensor, b: QTensor, dtype: torch.dtype, factor: float = 1.0, earlier: Tensor | None = None
    ) -> Tensor:
        if self._runs_native(a):
            return k_grouped_gemm_fp4(a, b, dtype, factor, earlier)
        return k_grouped_gemm_decoded(a, b, self.operand, dtype, factor, earlier)
