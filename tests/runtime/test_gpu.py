from types import SimpleNamespace

import pytest
import torch

from moedist.gemm.matmul import Matmul
from moedist.quant.formats import NVFP4
from moedist.runtime import gpu

CUDA = torch.device("cuda", 0)


@pytest.fixture
def described(monkeypatch):
    """From a value of TRITON_OVERRIDE_ARCH to the description of a GPU, by default an H100."""

    def describe(architecture, capability=(9, 0), kibibytes=227, hip=None):
        sizes = {"multi_processor_count": 132, "shared_memory_per_block_optin": kibibytes * 1024}
        found = SimpleNamespace(name="GPU", major=capability[0], minor=capability[1], **sizes)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", architecture)
        gpu.describe.cache_clear()
        return gpu.describe(CUDA)

    yield describe
    gpu.describe.cache_clear()


@pytest.mark.parametrize(
    ("architecture", "name", "kibibytes", "has_tma", "operand"),
    [
        ("", "GPU", 227, True, torch.float8_e4m3fn),
        ("sm90", "GPU", 227, True, torch.float8_e4m3fn),
        ("sm80", "GPU as sm80", 163, False, torch.bfloat16),
        ("sm86", "GPU as sm86", 99, False, torch.bfloat16),
        ("sm89", "GPU as sm89", 99, False, torch.float8_e4m3fn),
    ],
)
def test_an_h100_poses_as_the_gpu_for_which_triton_compiles(architecture, name, kibibytes, has_tma, operand, described):
    found = described(architecture)
    assert (found.name, found.shared_bytes, found.multiprocessors) == (name, kibibytes * 1024, 132)
    assert found.has_tma == found.is_hopper == has_tma
    assert Matmul.on(CUDA, "auto", NVFP4).operand == operand


def test_posing_adds_no_shared_memory(described):
    assert described("sm80", (8, 9), 99).shared_bytes == 99 * 1024


def test_amd_has_no_tma_and_its_architectures_are_left_to_triton(described):
    found = described("gfx942", (9, 4), 64, hip="7")
    assert found.is_amd and not found.has_tma and not found.has_fp8


def test_an_architecture_that_triton_would_refuse_is_refused(described):
    with pytest.raises(ValueError, match=r"TRITON_OVERRIDE_ARCH is 'sm_80'.*'sm80'"):
        described("sm_80")
