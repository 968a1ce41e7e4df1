"""csrc/ compiled for every target, and the cache. Nothing here runs a kernel."""

import os
import re
import shutil
import subprocess

import pytest
import torch

from moedist.runtime.gpu import Gpu
from moedist.runtime.kernels import driver, nvrtc
from moedist.w4a16.gemm import MAX_ROUTED_TOKENS
from moedist.w4a16.gemm_kernel import EXPAND_TILES, program
from moedist.w4a16.shapes import STATIC_SHARED_BYTES
from tests.processes import output_of, start
from tests.w4a16.test_gemm import DENSE_SHAPES, ROUTED_SHAPES

if not os.environ.get("CI"):
    pytest.importorskip("cuda.bindings", reason="this torch comes without NVRTC")

SHARED_KIB = {(8, 0): 163, (9, 0): 227, (10, 0): 227, (12, 0): 99, (12, 1): 99}  # the most for one block
CAPABILITIES = [each if each == (9, 0) else pytest.param(each, marks=pytest.mark.other_target) for each in SHARED_KIB]
SMALL = program("expand", torch.float32, TILES=1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "moedist"


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "CSRC", shutil.copytree(nvrtc.CSRC, tmp_path / "some sources"))
    return nvrtc.CSRC


def number(pattern, log):
    return int(found[1]) if (found := re.search(pattern, log)) else 0


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES, ids=nvrtc.architecture)
def test_every_kernel_compiles_fits_and_converts_in_hardware_where_there_is_any(capability):
    target, gpu = nvrtc.target_for(capability), Gpu("", capability, 1, 1024 * SHARED_KIB[capability])
    if nvrtc.is_portable(target):
        pytest.skip(nvrtc.portable_reason(capability))
    routed = {"EXPERTS": 2048, "MAX_TOKENS": MAX_ROUTED_TOKENS}
    for dtype, in_ptx in ((torch.bfloat16, "bf16"), (torch.float16, "f16")):
        for name, shapes, macros in (("dense", DENSE_SHAPES, {}), ("experts", ROUTED_SHAPES, routed)):
            for shape in {shape.within(gpu) for shape in shapes}:
                build = nvrtc.build(program(name, dtype, shape, **macros), target)
                assert f"mma.sync.aligned.m16n8k16.row.col.f32.{in_ptx}" in build.ptx
                assert ("cvt.rn.f16x2.e2m1x2" in build.ptx) == (capability >= (10, 0))
                assert number(r"(\d+) bytes smem", build.log) <= STATIC_SHARED_BYTES
                assert shape.stages >= 2 and shape.shared_bytes + STATIC_SHARED_BYTES <= gpu.shared_bytes
                # The shapes with 128 sums to a thread spill a few words, and are the fastest all the same.
                budget = 40 if shape.token_tiles * shape.row_tiles > 24 * shape.row_warps else 0
                assert target != "sm_90a" or number(r"(\d+) bytes spill stores", build.log) <= budget, shape
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        assert nvrtc.build(program("expand", dtype, TILES=EXPAND_TILES), target).cubin.startswith(b"\x7fELF")
    shapes = ROUTED_SHAPES if target == "sm_90a" else ROUTED_SHAPES[:1]
    for halves in (
        program("expand", torch.bfloat16, TILES=EXPAND_TILES, OUTER_SCALES=2),
        *(program("experts", torch.bfloat16, shape.within(gpu), **routed, OUTER_SCALES=2) for shape in shapes),
    ):
        assert not number(r"(\d+) bytes spill stores", nvrtc.build(halves, target).log)


@pytest.fixture
def nvrtc_12_8(monkeypatch):
    known = [70, 75, 80, 86, 87, 89, 90, 100, 101, 120]
    monkeypatch.setattr(nvrtc.bindings().nvrtc, "nvrtcGetSupportedArchs", lambda: (0, known))
    driver._target.cache_clear()
    yield
    driver._target.cache_clear()


def test_a_gpu_that_nvrtc_knows_gets_its_own_target_with_no_warning(nvrtc_12_8, recwarn):
    assert [driver._target(each) for each in ((8, 9), (9, 0), (12, 0))] == ["sm_89", "sm_90a", "sm_120a"]
    assert not recwarn


@pytest.mark.parametrize(
    ("capability", "target"), [((10, 3), "compute_100"), ((11, 0), "compute_100"), ((12, 1), "compute_120")]
)
def test_a_later_gpu_warns_once_and_gets_ptx_that_assembles_for_it(capability, target, nvrtc_12_8, cache, recwarn):
    assert driver._target(capability) == driver._target(capability) == target
    assert [f"not know {nvrtc.architecture(capability)}" in str(warning.message) for warning in recwarn] == [True]
    image = nvrtc.cubin(SMALL, target)
    assert image.endswith(b"\0") and image == nvrtc.cubin(SMALL, target)
    ptxas = pytest.importorskip("triton").knobs.nvidia.ptxas_blackwell  # in place of the driver's compiler
    if float(ptxas.version) < max(13, float(nvrtc.version())):
        pytest.skip("needs a ptxas that knows the GPU and this NVRTC's PTX")
    (cache / "kernel.ptx").write_bytes(image[:-1])
    subprocess.run([ptxas.path, "-arch=sm_{}{}".format(*capability), "kernel.ptx"], cwd=cache, check=True)


def test_a_failed_compile_shows_its_log_and_caches_nothing(cache, sources):
    (sources / "dtype.cuh").write_text("int broken = misspelt;")
    with pytest.raises(RuntimeError, match=r'dtype\.cuh\(1\): error: identifier "misspelt" is undefined'):
        nvrtc.cubin(SMALL, "sm_90a")
    assert not cache.exists()


def test_the_cache_is_by_source_macros_and_target_and_survives_damage(cache, sources, monkeypatch):
    builds, build = [], nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda *args: builds.append(args) or build(*args))
    image = nvrtc.cubin(SMALL, "sm_90a")
    assert nvrtc.cubin(SMALL, "sm_90a") == image and len(builds) == 1
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert nvrtc.cubin(SMALL, "sm_90a") == nvrtc.cubin(SMALL, "sm_90a") == image and len(builds) == 2
    others = [nvrtc.cubin(SMALL, "sm_80"), nvrtc.cubin(program("expand", torch.float32, TILES=2), "sm_90a")]
    header = sources / "decode.cuh"
    header.write_text(header.read_text().replace("GAIN = 128", "GAIN = 64"))
    assert len({image, *others, nvrtc.cubin(SMALL, "sm_90a")}) == 4


def test_a_cache_that_cannot_be_written_is_a_warning(cache):
    cache.touch()
    with pytest.warns(UserWarning, match="set XDG_CACHE_HOME"):
        assert nvrtc.cubin(SMALL, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.slow
def test_ranks_that_start_together_all_get_whole_code(cache):
    code = f"""
import hashlib, multiprocessing
from moedist.runtime.kernels.nvrtc import Program, cubin

def rank(barrier):
    barrier.wait()
    print(*{{hashlib.sha256(cubin({SMALL!r}, "sm_90a")).hexdigest() for _ in range(20)}}, end=" ", flush=True)

forking = multiprocessing.get_context("fork")
barrier = forking.Barrier(8)
for _ in range(8):
    forking.Process(target=rank, args=(barrier,)).start()
"""
    digests = re.findall(r"\w{64}", output_of(start("-W", "error::UserWarning", "-c", code)))
    assert len(digests) == 8 and len(set(digests)) == 1 and len(list(cache.iterdir())) == 1
