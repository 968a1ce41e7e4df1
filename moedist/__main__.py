"""`python -m moedist`: what this machine has, and the path that each op takes on it.

The answers come from the code that decides them.
"""

import argparse
import importlib
import platform
import signal
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import moedist
from moedist.experts.backends.base import Backend
from moedist.experts.backends.choice import choose_backend
from moedist.experts.backends.decoded import Decoded
from moedist.experts.backends.requantized import OnCodes
from moedist.gemm.self_check import native_failure
from moedist.recipe import RECIPES, Recipe
from moedist.runtime import gpu
from moedist.runtime.kernels import driver, nvrtc, uses_kernels
from moedist.runtime.kernels.triton_support import narrow_obstacle, require_assembler
from moedist.w4a16.gemm_kernel import program
from moedist.w4a16.shapes import dense_shape
from moedist.w4a16.tiled import TILE_COLUMNS, TILE_ROWS

ABSENT = "not installed"
LABEL_WIDTH = 26
DTYPE = torch.bfloat16
OPERANDS = {torch.float8_e4m3fn: "fp8", torch.bfloat16: "bf16"}
REFERENCES = "plain torch"


def version_of(module: str) -> str:
    """Find a version by importing the module: its distribution may be broken, or renamed as ROCm's Triton is."""
    try:
        return importlib.import_module(module).__version__
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):  # the module itself is missing, not a dependency
            return ABSENT
        raise


def dotted(numbers: Iterable[object]) -> str:
    return ".".join(map(str, numbers))


def nvrtc_version() -> str:
    if version_of("cuda.bindings") == ABSENT:
        return ABSENT
    return nvrtc.version()


def libraries() -> dict[str, Callable[[], str]]:
    return {
        "Python": platform.python_version,
        "torch": partial(version_of, "torch"),
        "HIP" if torch.version.hip else "CUDA": lambda: torch.version.hip or torch.version.cuda or ABSENT,
        "Triton": partial(version_of, "triton"),
        "NCCL": lambda: dotted(torch.cuda.nccl.version()) if dist.is_nccl_available() else ABSENT,
        "cuda-bindings": partial(version_of, "cuda.bindings"),
        "NVRTC": nvrtc_version,
        "transformers": partial(version_of, "transformers"),
        "Hydra": partial(version_of, "hydra"),
    }


def gpu_name(index: int) -> str:
    found = torch.cuda.get_device_properties(index)
    kind = found.gcnArchName if torch.version.hip else f"compute capability {found.major}.{found.minor}"
    return f"{found.name}, {kind}, {found.total_memory / 2**30:.0f} GiB"


def devices() -> dict[str, torch.device]:
    """One device of each kind of GPU, by its heading, or else the CPU."""
    cpu = torch.device("cpu")
    if not torch.cuda.is_available():
        reason = "torch sees no GPU" if torch.version.cuda or torch.version.hip else "this torch is built for CPUs only"
        return {f"cpu: {reason}": cpu}
    kinds: dict[str, list[int]] = {}
    try:
        for index in range(torch.cuda.device_count()):
            kinds.setdefault(gpu_name(index), []).append(index)
    except Exception as error:  # torch's errors at start-up have no common class
        return {f"cpu: torch cannot start the GPU: {error}": cpu}
    return {
        f"cuda:{','.join(map(str, alike))}: {name}": torch.device("cuda", alike[0]) for name, alike in kinds.items()
    }


def paths_on(device: torch.device) -> dict[str, Callable[[], str]]:
    """For each op, a function that gives its path, or raises what keeps it from running."""
    return {
        "router": partial(_kernels, device),
        "quantizers": partial(_kernels, device),
        **{f"experts, {name}": partial(_experts, Recipe.named(name), device) for name in RECIPES},
        "16- and 8-bit GEMMs": partial(_loads, device),
        "exchange": partial(_exchange, device),
        "frozen, W4A16": partial(_frozen, device),
    }


def _kernels(device: torch.device) -> str:
    if not uses_kernels(device):
        return REFERENCES
    import triton

    if triton.knobs.runtime.interpret:
        return "Triton's interpreter, since TRITON_INTERPRET is set"
    triton.runtime.driver.active.get_current_target()  # raises without libcuda or a C compiler, as a launch would
    require_assembler(gpu.describe(device).capability)
    return "Triton kernels"


def _experts(recipe: Recipe, device: torch.device) -> str:
    _kernels(device)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the row gives the reason itself
        backend = choose_backend(recipe, "swiglu", device, DTYPE)
    forward, backward = _backend(backend, device), _backend(backend.for_backward, device)
    path = forward if forward == backward else f"forward: {forward}; backward: {backward}"
    obstacle = narrow_obstacle(gpu.describe(device).capability) if recipe.quantized else None
    return f"{path} ({obstacle})" if obstacle else path


def _backend(backend: Backend[Any, Any], device: torch.device) -> str:
    name = f"{type(backend).__name__} backend"
    if not isinstance(backend, OnCodes):
        return f"{name}, {_gemm(OPERANDS[backend.operand if isinstance(backend, Decoded) else backend.dtype], device)}"
    decoded = f"{name}, {_gemm(OPERANDS[backend.matmul.operand], device)}"
    if not backend.matmul.native:
        return decoded
    assert backend.outputs.layout is not None
    if failure := native_failure(backend.outputs.format, backend.outputs.layout, device):
        return f"{decoded} (the fp4 kernels failed their self-check: {failure})"
    return f"{name}, {_gemm('fp4', device)}"


def _gemm(operands: str, device: torch.device) -> str:
    if not uses_kernels(device):
        return f"{operands} operands in {REFERENCES}"
    capability = gpu.describe(device).capability
    if (0, 0) < capability < (8, 0):
        return f"{operands} operands, for which this GPU has no tensor cores"
    if operands == OPERANDS[torch.float8_e4m3fn] and narrow_obstacle(capability):
        return "fp8 operands on fp16 tensor cores"
    return f"{operands} tensor cores"


def _loads(device: torch.device) -> str:
    if _kernels(device) == REFERENCES:
        return REFERENCES
    return "persistent, with TMA" if gpu.describe(device).has_tma else "a program a tile, with pointer loads"


def _exchange(device: torch.device) -> str:
    """Name the backend that torch gives a process group here, since the exchange uses the caller's group."""
    _kernels(device)
    name = dist.get_default_backend_for_device(device)
    if not dist.is_backend_available(name):
        raise RuntimeError(f"this torch was built without {name}")
    return f"all-to-all over {name}, torch's default here"


def _frozen(device: torch.device) -> str:
    """Compile one W4A16 kernel, which shows that this NVRTC works, and how csrc/ decodes on it."""
    if not uses_kernels(device):
        return REFERENCES
    shape = dense_shape(1, TILE_ROWS, TILE_COLUMNS, driver.supported_gpu(device))
    capability = torch.cuda.get_device_capability(device)  # the real one, as in driver.py
    target = nvrtc.target_for(capability)
    ptx = nvrtc.build(program("dense", DTYPE, shape), target).ptx
    decoding = "the conversion instruction" if "e2m1x2" in ptx else "bit arithmetic"
    path = f"CUDA kernels for {target}, decoding by {decoding}"
    if nvrtc.is_portable(target):
        return f"{path} (as PTX that the driver compiles, since {nvrtc.portable_reason(capability)})"
    return path


def show(heading: str, rows: Mapping[str, Callable[[], str]]) -> None:
    print(heading)
    for label, find in rows.items():
        try:
            answer = find()
        except Exception as error:  # this is run on broken installations, so one failure must not hide the other rows
            answer = f"cannot run: {type(error).__name__}: {error}"
        print(f"  {label}".ljust(LABEL_WIDTH) + textwrap.indent(answer, " " * LABEL_WIDTH).strip(), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m moedist",
        description="Print the library versions, the GPUs, and the path that each op takes on them by default.",
        epilog="To train a model: torchrun --nproc-per-node N -m moedist.train",
    )
    parser.add_argument("--version", action="version", version=f"moedist {moedist.__version__}")
    parser.parse_args(arguments)
    show(f"moedist {moedist.__version__} in {Path(moedist.__file__).parent}", libraries())
    for heading, device in devices().items():
        show(f"\n{heading}", paths_on(device))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` brings no traceback
    main()
