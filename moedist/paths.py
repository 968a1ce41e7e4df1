"""The path that each op takes on a device, in words. The answers come from the code that decides them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from moedist import backend, driver, nvrtc
from moedist.experts.flows.base import Flow
from moedist.experts.flows.decoded import Decoded
from moedist.experts.flows.requantized import Nvidia, Requantized
from moedist.experts.precision import choose_precision
from moedist.gemm.matmul import capability
from moedist.gemm.self_check import native_failure
from moedist.gemm.w4a16_kernel import program
from moedist.gemm.w4a16_shapes import dense_shape
from moedist.quant.tiled import TILE_ROWS
from moedist.recipe import NAMES, Recipe

ACTIVATIONS = torch.bfloat16
OPERANDS = {torch.float8_e4m3fn: "fp8", torch.bfloat16: "bf16"}
TWINS = "plain torch"


def paths_on(device: torch.device) -> dict[str, Callable[[], str]]:
    """For each op, a function that gives its path, or raises what keeps it from running."""
    return {
        "router": partial(_kernels, device),
        "quantizers": partial(_kernels, device),
        **{f"experts, {name}": partial(_experts, Recipe.named(name), device) for name in NAMES},
        "exchange": partial(_exchange, device),
        "frozen, W4A16": partial(_frozen, device),
    }


def _kernels(device: torch.device) -> str:
    if device.type not in backend.KERNEL_DEVICES:
        return TWINS
    import triton

    if triton.knobs.runtime.interpret:
        return "Triton's interpreter, since TRITON_INTERPRET is set"
    triton.runtime.driver.active.get_current_target()  # raises without libcuda or a C compiler, as a launch would
    return "Triton kernels"


def _experts(recipe: Recipe, device: torch.device) -> str:
    _kernels(device)
    precision = choose_precision(recipe, device, ACTIVATIONS)
    forward, backward = _flow(precision.forward, device), _flow(precision.backward, device)
    return forward if forward == backward else f"forward: {forward}; backward: {backward}"


def _flow(flow: Flow, device: torch.device) -> str:
    name = f"{type(flow).__name__} flow"
    if not isinstance(flow, Requantized | Nvidia):
        return f"{name}, {_gemm(OPERANDS[flow.operand if isinstance(flow, Decoded) else flow.dtype], device)}"
    decoded = f"{name}, {_gemm(OPERANDS[flow.matmul.operand], device)}"
    if not flow.matmul.native:
        return decoded
    assert flow.outputs.layout is not None
    if failure := native_failure(flow.outputs.format, flow.outputs.layout, device):
        return f"{decoded} (the fp4 kernels failed their self-check: {failure})"
    return f"{name}, {_gemm('fp4', device)}"


def _gemm(operands: str, device: torch.device) -> str:
    if device.type not in backend.KERNEL_DEVICES:
        return f"{operands} operands in {TWINS}"
    if (0, 0) < capability(device) < (8, 0):
        return f"{operands} operands, for which this card has no tensor cores"
    return f"{operands} tensor cores"


def _exchange(device: torch.device) -> str:
    """The exchange takes the caller's process group, so this is the backend that torch would give one."""
    _kernels(device)
    name = dist.get_default_backend_for_device(device)
    if not dist.is_backend_available(name):
        raise RuntimeError(f"this torch was built without {name}")
    return f"all-to-all over {name}, torch's default here"


def _frozen(device: torch.device) -> str:
    """It compiles one kernel, which shows whether this NVRTC knows the card, and how csrc/ decodes on it."""
    if device.type not in backend.KERNEL_DEVICES:
        return TWINS
    shape = dense_shape(1, TILE_ROWS, driver.card_of(device))
    target = nvrtc.architecture(torch.cuda.get_device_capability(device))
    ptx = nvrtc.build(program("dense", ACTIVATIONS, shape), target).ptx
    decoding = "the conversion instruction" if "e2m1x2" in ptx else "bit arithmetic"
    return f"CUDA kernels for {target}, decoding by {decoding}"
