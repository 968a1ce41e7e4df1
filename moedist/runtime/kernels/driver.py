"""Launching a kernel of csrc/ on torch's current device and stream."""

import ctypes
import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from moedist.runtime import compat, gpu
from moedist.runtime.gpu import Gpu
from moedist.runtime.kernels.nvrtc import Program, bindings, checked, cubin, is_portable, portable_reason, target_for
from moedist.runtime.replay.recording import current


def supported_gpu(device: torch.device) -> Gpu:
    """The device's description. Raises if csrc/ cannot run on it."""
    found = gpu.describe(device)
    if found.capability < (8, 0):
        raise RuntimeError(
            f"frozen weights cannot run on {found.name}; they need a CPU, or an NVIDIA GPU of compute "
            "capability 8.0 or later"
        )
    return found


def launch(
    program: Program, grid: tuple[int, int], threads: int, shared_bytes: int, *args: Tensor | int | None
) -> None:
    """Launch `program`, compiling it if needed. Tensors and None are passed as pointers, and integers as `int`."""
    types = tuple(ctypes.c_int if isinstance(arg, int | torch.SymInt) else ctypes.c_void_p for arg in args)
    if (recording := current.recording) is None:
        values = tuple(arg if isinstance(arg, int) else 0 if arg is None else arg.data_ptr() for arg in args)
        start(program, grid, threads, shared_bytes, types, values)
        return
    script = recording.script
    codes = [
        recording.address(arg) if isinstance(arg, Tensor) else script.expression(0 if arg is None else arg)
        for arg in args
    ]
    script.add(
        f"{script.constant(start)}({script.listed([program, grid, threads, shared_bytes, types])}({', '.join(codes)},))"
    )


def start(
    program: Program, grid: tuple[int, int], threads: int, shared_bytes: int, types: tuple[type, ...],
    values: tuple[int, ...],
) -> None:  # fmt: skip
    driver, device = bindings().driver, compat.current_device()
    if not int(checked(driver.cuCtxGetCurrent(), "finding the CUDA context")):  # a thread that has made no CUDA call
        torch.cuda.set_device(device)
    function, stream = _loaded(program, shared_bytes, device), compat.raw_stream(device)
    result = driver.cuLaunchKernel(function, *grid, 1, threads, 1, 1, shared_bytes, stream, (values, types), 0)
    checked(result, "a kernel's launch")


@functools.cache
def _target(capability: tuple[int, int]) -> str:
    if is_portable(target := target_for(capability)):
        warnings.warn(
            f"{portable_reason(capability)}, so the driver compiles the frozen weights' kernels from PTX for {target}, "
            "without the FP4 conversion instruction; a torch built for a later CUDA would use it",
            RuntimeWarning,
            stacklevel=1,
        )
    return target


@functools.cache
def _loaded(program: Program, shared_bytes: int, device: int) -> Any:
    driver, doing = bindings().driver, f"loading the kernel {program.name}"
    image = cubin(program, _target(torch.cuda.get_device_capability(device)))  # the real one, whatever it poses as
    module = checked(driver.cuModuleLoadData(image), doing)
    function = checked(driver.cuModuleGetFunction(module, program.name.encode()), doing)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_bytes), doing)
    return function
