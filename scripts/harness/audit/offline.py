"""Making this process compile for a GPU that is not here. It must not have TRITON_INTERPRET set."""

from dataclasses import dataclass, replace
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
    """One GPU, as Triton and as moedist describe it. With `only_gemms` the audit leaves out other kernels."""

    triton: GPUTarget
    gpu: Gpu
    only_gemms: bool = False


def _nvidia(architecture: int, multiprocessors: int, kibibytes: int) -> Target:
    described = Gpu(f"sm_{architecture}", divmod(architecture, 10), multiprocessors, kibibytes * 1024)
    return Target(GPUTarget("cuda", architecture, 32), described)


def _amd(name: str, multiprocessors: int, kibibytes: int) -> Target:
    return Target(GPUTarget("hip", name, 64), Gpu(name, (0, 0), multiprocessors, kibibytes * 1024, is_amd=True))


TARGETS = {
    "sm_80": _nvidia(80, 108, 163),
    "sm_86": replace(_nvidia(86, 84, 99), only_gemms=True),
    "sm_89": replace(_nvidia(89, 142, 99), only_gemms=True),
    "sm_90": _nvidia(90, 132, 227),
    "sm_100": _nvidia(100, 148, 227),
    "sm_120": _nvidia(120, 170, 99),
    "gfx942": replace(_amd("gfx942", 304, 64), only_gemms=True),
    "gfx950": _amd("gfx950", 256, 160),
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
