"""Running code on the kernels and on the references, and comparing what comes out."""

import contextlib
import dataclasses
import importlib.util
import os

import numpy as np
import pytest
import torch

from moedist.gemm import matmul
from moedist.runtime import gpu
from moedist.runtime import kernels as choice
from moedist.runtime.replay import cache
from tests import cuda_on_cpu

GPU = torch.cuda.is_available()
BEST_DEVICE = torch.device("cuda" if GPU else "cpu")
ALWAYS_REPLAY = os.environ.get("MOEDIST_REPLAY") == "1"
WIDTHS = [5, 16, 30, 64, 128, 200, 511, 1000, 2048]  # an expert count for each shape of the router's tiles
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="this torch comes without Triton")


@contextlib.contextmanager
def kernels(replay=ALWAYS_REPLAY):
    """Use the kernels on the device that this yields. Fresh buffers hold NaN or 0xFF, so unwritten bytes show.

    A GPU replays in any case. The interpreter does so only if asked, because recording would double its tests' time.
    """
    pytest.importorskip("triton", reason="this torch comes without Triton")
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(choice, "KERNEL_DEVICES", {BEST_DEVICE.type})
        if not GPU:  # it takes half a minute in the interpreter, and has a test of its own
            patch.setattr(matmul, "native_failure", lambda *_: None)
            cuda_on_cpu.install(patch)
            if replay:
                importlib.import_module("tests.replay_on_cpu").install(patch)
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield BEST_DEVICE
        finally:
            torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def without_tma():
    """Have the interpreter pose as an L40S, so that the grouped GEMMs take their kernels with pointers."""
    if GPU:
        pytest.skip("a GPU takes these kernels under TRITON_OVERRIDE_ARCH")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "describe", lambda _: gpu.posing_as(gpu.NO_GPU, "sm89"))
        forget_recordings()
        try:
            yield
        finally:
            forget_recordings()


@contextlib.contextmanager
def without_replay():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "REPLAY_DEVICES", set())
        yield


def forget_recordings():
    for recordings in cache.RECORDINGS.values():
        recordings.clear()


@contextlib.contextmanager
def references():
    """Keep CPU tensors on the references even inside `kernels`, as they are where there is a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "KERNEL_DEVICES", {"cuda"})
        patch.setattr(cache, "REPLAY_DEVICES", cache.REPLAY_DEVICES - {"cpu"})
        yield


def skip_without_fp4(device, matmul, format):
    """Triton emulates MXFP4 on any GPU, and the interpreter NVFP4 too."""
    if device.type == "cuda" and matmul == "fp4" and format == "nvfp4" and torch.cuda.get_device_capability()[0] < 10:
        pytest.skip("needs a GPU with NVFP4 instructions")


def move(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, tuple | list):
        items = [move(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: move(item, device) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return type(value)(**{f.name: move(getattr(value, f.name), device) for f in dataclasses.fields(value)})
    return value


def kernel_and_reference(op, *args):
    """The results of both sides of `op` on the same CPU arguments, on the CPU."""
    with kernels() as device:
        got = move(op(*move(args, device)), "cpu")
    return got, op(*args)


def error(got, want):
    """‖got − want‖ / ‖want‖. NaN fails every comparison, and where `want` is zero only zero passes."""
    assert got.shape == want.shape
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    return ((got - want).norm() / want.norm().clamp_min(1e-300)).item()


def same_bytes(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return torch.equal(
        *(
            x.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for x in (got, want)
        )
    )


def ends_of(sizes, device="cpu"):
    return torch.tensor(sizes, device=device).cumsum(0).int()


def errors(got, want):
    return [error(*pair) for pair in zip(got, want, strict=True)]


def all_same(got, want):
    return all(same_bytes(*pair) for pair in zip(got, want, strict=True))


def within(limit, got, want):
    return all(value < limit for value in errors(got, want))
