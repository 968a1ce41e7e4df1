"""Making this process compile for a GPU that is not here. It must not have TRITON_INTERPRET set."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moedist.gemm import matmul
from moedist.runtime import gpu, kernels
from moedist.runtime.gpu import Gpu


@dataclass(frozen=True)
class Target:
    """One GPU, as Triton and as moedist describe it."""

    triton: GPUTarget
    gpu: Gpu


def _nvidia(major: int, multiprocessors: int, kibibytes: int) -> Target:
    return Target(GPUTarget("cuda", 10 * major, 32), Gpu(f"sm_{major}0", (major, 0), multiprocessors, kibibytes * 1024))


TARGETS = {
    "sm_80": _nvidia(8, 108, 163),
    "sm_90": _nvidia(9, 132, 227),
    "sm_100": _nvidia(10, 148, 227),
    "sm_120": _nvidia(12, 170, 99),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), Gpu("gfx950", (0, 0), 256, 160 * 1024)),
}


def pretend_driver(target: Target) -> None:
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target.triton
        )
    )


def compile_instead_of_launching(target: Target) -> list[Any]:
    """From now on a launch on meta tensors only compiles. Returns the list that collects the compiled kernels."""
    pretend_driver(target)
    compiled: list[Any] = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        if kernel not in compiled:
            compiled.append(kernel)

    for owner, name, value in (
        (triton.JITFunction, "run", compile_only),
        (kernels, "KERNEL_DEVICES", {"meta"}),
        (gpu, "describe", lambda _: target.gpu),
        (matmul, "native_failure", lambda *_: None),
        (torch.version, "hip", "7" if target.triton.backend == "hip" else None),
        (torch, "is_autocast_enabled", lambda _: False),  # meta has no autocast
    ):
        mock.patch.object(owner, name, value).start()
    return compiled
