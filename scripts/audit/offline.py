"""Making this process compile for a card that is not here. It must not have TRITON_INTERPRET set."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moedist import backend
from moedist.gemm import grouped_kernel, matmul
from moedist.gemm.tiles import Card


@dataclass(frozen=True)
class Target:
    """`capability` is an NVIDIA card's, and (0, 0) for AMD's."""

    triton: GPUTarget
    card: Card
    capability: tuple[int, int] = (0, 0)


def _nvidia(major: int, processors: int, kibibytes: int) -> Target:
    return Target(GPUTarget("cuda", 10 * major, 32), Card(processors, kibibytes * 1024, hopper=major == 9), (major, 0))


TARGETS = {
    "sm_80": _nvidia(8, 108, 163),
    "sm_90": _nvidia(9, 132, 227),
    "sm_100": _nvidia(10, 148, 227),
    "sm_120": _nvidia(12, 170, 99),
    "gfx950": Target(GPUTarget("hip", "gfx950", 64), Card(256, 160 * 1024)),
}


def pretend_driver(target: Target) -> None:
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 7, get_current_target=lambda: target.triton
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
        (backend, "KERNEL_DEVICES", {"meta"}),
        (grouped_kernel, "card", lambda _: target.card),
        (matmul, "capability", lambda _: target.capability),
        (matmul, "native_failure", lambda *_: None),
        (torch.version, "hip", "7" if target.triton.backend == "hip" else None),
        (torch, "is_autocast_enabled", lambda _: False),  # meta has no autocast
    ):
        mock.patch.object(owner, name, value).start()
    return compiled
