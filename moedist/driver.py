"""Launching a kernel of csrc/ on torch's current device and stream."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moedist.nvrtc import Program, architecture, bindings, checked, cubin


class Card(NamedTuple):
    """What a launch shape depends on. `shared_bytes` is the most that one block can have."""

    multiprocessors: int
    shared_bytes: int


@functools.cache
def card_of(device: torch.device) -> Card:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise RuntimeError(
            f"frozen weights cannot run on {properties.name}; they need a CPU, or an NVIDIA GPU of compute "
            "capability 8.0 or later"
        )
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def launch(
    program: Program, grid: tuple[int, int], threads: int, shared_bytes: int, *args: Tensor | int | None
) -> None:
    """Tensors and None go as pointers, and integers as `int`."""
    driver, device = bindings().driver, torch.cuda.current_device()
    if not int(checked(driver.cuCtxGetCurrent(), "finding the CUDA context")):  # a thread that has made no CUDA call
        torch.cuda.set_device(device)
    values = tuple(arg if isinstance(arg, int) else 0 if arg is None else arg.data_ptr() for arg in args)
    types = tuple(ctypes.c_int if isinstance(arg, int) else ctypes.c_void_p for arg in args)
    function, stream = _loaded(program, shared_bytes, device), torch._C._cuda_getCurrentRawStream(device)
    result = driver.cuLaunchKernel(function, *grid, 1, threads, 1, 1, shared_bytes, stream, (values, types), 0)
    checked(result, "a kernel's launch")


@functools.cache
def _loaded(program: Program, shared_bytes: int, device: int) -> Any:
    driver, doing = bindings().driver, f"loading the kernel {program.name}"
    image = cubin(program, architecture(torch.cuda.get_device_capability(device)))
    module = checked(driver.cuModuleLoadData(image), doing)
    function = checked(driver.cuModuleGetFunction(module, program.name.encode()), doing)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_bytes), doing)
    return function
