"""`python -m moedist`. Without a GPU, the GPUs are made up."""

import platform
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import moedist
from moedist import __main__ as command
from moedist.experts.backends import choice
from moedist.gemm import block_scaled, grouped, matmul, self_check
from moedist.recipe import NAMES
from moedist.runtime import gpu
from moedist.runtime.gpu import NO_GPU
from moedist.runtime.kernels import nvrtc, uses_kernels
from tests.processes import ROOT, python, start
from tests.sides import needs_gpu, needs_triton

CPU = torch.device("cpu")
CACHES = gpu.describe, matmul._trusted, matmul._warn_of_decoding, self_check.native_failure, choice._backend


def sections(report):
    """{heading: {label: answer}}"""
    blocks = [block.splitlines() for block in report.split("\n\n")]
    return {heading: dict(re.findall(r"^  (\S.*?)  +(.*)", "\n".join(rows), re.M)) for heading, *rows in blocks}


@pytest.fixture
def patch(monkeypatch):
    for cached in CACHES:
        cached.cache_clear()
    yield monkeypatch
    for cached in CACHES:
        cached.cache_clear()


@pytest.fixture
def report_on(patch, capsys):
    """From compute capabilities to the sections for such GPUs. Only the answers of torch and Triton are made up."""
    triton = pytest.importorskip("triton", reason="this torch comes without Triton")
    pytest.importorskip("cuda.bindings", reason="this torch comes without NVRTC")
    patch.delenv("TRITON_INTERPRET", raising=False)
    patch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None)))
    patch.setattr(command, "native_failure", lambda *_: None)
    patch.setattr(command, "libraries", dict)

    def report(*capabilities):
        def properties(device):
            major, minor = capabilities[getattr(device, "index", device)]
            sizes = {"total_memory": 80 * 2**30, "multi_processor_count": 132, "shared_memory_per_block_optin": 101376}
            return SimpleNamespace(name="GPU", major=major, minor=minor, gcnArchName="gfx950", **sizes)

        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        patch.setattr(torch.cuda, "get_device_properties", properties)
        command.main([])
        return dict(list(sections(capsys.readouterr().out).items())[1:])

    return report


@pytest.mark.parametrize(
    ("option", "printed"), [("--version", f"moedist {moedist.__version__}\n"), ("--help", "usage: python -m moedist")]
)
def test_help_and_version(option, printed, capsys):
    with pytest.raises(SystemExit, match="0"):
        command.main([option])
    assert capsys.readouterr().out.startswith(printed)


@pytest.mark.slow
def test_it_runs_on_a_torch_for_cpus_with_nothing_else():
    code = """
import runpy, sys
sys.modules.update(triton=None, cuda=None, hydra=None, transformers=None)
import torch
torch.version.cuda, torch.distributed.is_nccl_available = None, lambda: False
runpy.run_module("moedist", run_name="__main__")
"""
    output, errors = start("-c", code, CUDA_VISIBLE_DEVICES="").communicate()
    assert "Traceback" not in errors
    (title, versions), (device, ops) = sections(output).items()
    assert title.startswith(f"moedist {moedist.__version__} in ")
    absent = dict.fromkeys(
        ["CUDA", "Triton", "NCCL", "cuda-bindings", "NVRTC", "transformers", "Hydra"], "not installed"
    )
    assert versions == {"Python": platform.python_version(), "torch": torch.__version__, **absent}
    assert device == "cpu: this torch is built for CPUs only"
    assert "gloo" in ops.pop("exchange")
    assert len(ops) == 4 + len(NAMES) and all(path.endswith("plain torch") for path in ops.values())


def test_a_broken_library_is_not_called_absent(tmp_path, patch, capsys):
    (tmp_path / "broken.py").write_text("import something_that_it_needs")
    patch.syspath_prepend(tmp_path)
    command.show("heading", {name: lambda name=name: command.version_of(name) for name in ("broken", "torch")})
    assert sections(capsys.readouterr().out)["heading"] == {
        "broken": "cannot run: ModuleNotFoundError: No module named 'something_that_it_needs'",
        "torch": torch.__version__,
    }


@pytest.mark.parametrize(
    ("capability", "nvfp4", "frozen"),
    [
        (
            (7, 5),
            "Decoded backend, bf16 operands, for which this GPU has no tensor cores",
            "cannot run: .* 8.0 or later",
        ),
        ((8, 0), "Decoded backend, bf16 tensor cores", "CUDA kernels for sm_80, decoding by bit arithmetic"),
        ((9, 0), "Decoded backend, fp8 tensor cores", "CUDA kernels for sm_90a, decoding by bit arithmetic"),
        ((10, 0), "Requantized backend, fp4 tensor cores", "CUDA kernels for sm_100a, .* the conversion instruction"),
    ],
)
def test_paths_follow_the_gpu(capability, nvfp4, frozen, report_on):
    ops = report_on(capability)["cuda:0: GPU, compute capability {}.{}, 80 GiB".format(*capability)]
    assert ops["router"] == ops["quantizers"] == "Triton kernels" and "nccl" in ops["exchange"]
    assert ops["experts, nvfp4"] == nvfp4 and re.fullmatch(frozen, ops["frozen, W4A16"])
    assert ops["16- and 8-bit GEMMs"].endswith("TMA" if capability >= (9, 0) else "pointer loads")


def test_the_hardware_page_shows_an_h100_s_paths(report_on):
    (ops,) = report_on((9, 0)).values()
    assert ops in sections((ROOT / "docs" / "hardware.md").read_text()).values()


def test_gpus_of_one_kind_share_a_section(report_on):
    found = {heading.split(": ")[0]: ops for heading, ops in report_on((9, 0), (12, 0), (9, 0)).items()}
    assert {indices: ops["experts, nvfp4_fp8grad"] for indices, ops in found.items()} == {
        "cuda:0,2": "Decoded backend, fp8 tensor cores",
        "cuda:1": "forward: Requantized backend, fp4 tensor cores; backward: Decoded backend, fp8 tensor cores",
    }


def test_an_amd_gpu_decodes_to_bf16_and_has_no_frozen_weights(report_on, patch):
    patch.setattr(torch.version, "hip", "7.0")
    ops = report_on((9, 5))["cuda:0: GPU, gfx950, 80 GiB"]
    assert ops["experts, mxfp4"] == "Decoded backend, bf16 tensor cores" and "an NVIDIA GPU" in ops["frozen, W4A16"]


def test_a_failed_self_check_shows_with_the_path_taken_instead(report_on, patch):
    patch.setattr(command, "native_failure", lambda *_: "it differs")
    (ops,) = report_on((10, 0)).values()
    assert ops["experts, nvfp4"].endswith("fp8 tensor cores (the fp4 kernels failed their self-check: it differs)")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_triton_without_the_gpu_s_fp4_instructions_shows_with_the_path_taken_instead(report_on, patch):
    patch.setattr("triton.__version__", "3.7.1")
    (ops,) = report_on((12, 1)).values()
    reason = " (FP8 and FP4 instructions on compute capability 12.1 need Triton 3.8 or later, and this is 3.7.1)"
    for name in ("nvfp4", "mxfp4", "fp8"):
        assert ops[f"experts, {name}"] == f"Decoded backend, fp8 operands on fp16 tensor cores{reason}"
    assert ops["experts, nvfp4_nvidia"] == f"Nvidia backend, bf16 tensor cores{reason}"
    assert ops["experts, bf16"] == "Unquantized backend, bf16 tensor cores"


def test_a_gpu_that_is_newer_than_the_compilers(report_on):
    (ops,) = report_on((99, 0)).values()
    portable = r"CUDA kernels for compute_\d+0, decoding by bit arithmetic \(as PTX .* does not know sm_990a\)"
    assert re.fullmatch(portable, ops.pop("frozen, W4A16"))
    assert all(re.match("cannot run: .*not know sm_990a; .*TRITON_PTXAS_BLACKWELL_PATH", path) for path in ops.values())


def test_a_gpu_without_triton_or_nvrtc_has_a_reason_for_each_op(report_on, patch):
    patch.setitem(sys.modules, "triton", None)
    patch.setitem(sys.modules, "cuda.bindings.driver", None)
    nvrtc.bindings.cache_clear()
    (ops,) = report_on((9, 0)).values()
    assert re.match("cannot run: .*need .*cuda-bindings", ops.pop("frozen, W4A16"))
    assert len(ops) == 4 + len(NAMES) and all(re.match("cannot run: .*triton", path) for path in ops.values())


def test_the_interpreter_is_not_taken_for_the_kernels(report_on, patch):
    patch.setenv("TRITON_INTERPRET", "1")
    (ops,) = report_on((9, 0)).values()
    assert "interpreter" in ops["router"]


def test_a_gpu_that_does_not_start_leaves_the_cpu(patch):
    def fail():
        raise RuntimeError("the driver is too old")

    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "device_count", fail)
    assert command.devices() == {"cpu: torch cannot start the GPU: the driver is too old": CPU}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
@pytest.mark.parametrize("recipe", NAMES)
def test_the_operands_that_it_names_are_those_that_a_step_multiplies(recipe, capability, patch):
    patch.setattr(gpu, "describe", lambda _: NO_GPU._replace(capability=capability))
    assert not uses_kernels(CPU)
    named = re.findall(r"(\w+) operands", command.paths_on(CPU)[f"experts, {recipe}"]())
    layer = moedist.MoE(moedist.MoEConfig(32, 32, 4, 2, recipe=recipe), dtype=torch.bfloat16)
    references = {op.__wrapped__.__code__: None for op in (grouped.m_grouped_gemm, grouped.k_grouped_gemm)}
    references |= {
        op.__wrapped__.__code__: "fp4" for op in (block_scaled.m_grouped_gemm_fp4, block_scaled.k_grouped_gemm_fp4)
    }

    def operands_in(work):
        seen = set()

        def watch(frame, event, _):
            if event == "call" and frame.f_code in references:
                seen.add(references[frame.f_code] or command.OPERANDS[frame.f_locals["a"].values.dtype])

        sys.setprofile(watch)
        try:
            return work(), seen
        finally:
            sys.setprofile(None)

    y, forward = operands_in(lambda: layer(torch.randn(5, 32, dtype=torch.bfloat16, requires_grad=True)))
    _, backward = operands_in(y.sum().backward)
    assert (forward, backward) == ({named[0]}, {named[-1]})


@needs_gpu
@needs_triton
def test_on_a_real_gpu_every_op_has_a_kernel():
    report = python("-m", "moedist")
    print(report)
    assert "cannot run" not in report and "plain torch" not in report
    (_, versions), (device, ops), *_ = sections(report).items()
    major, minor = torch.cuda.get_device_capability(0)
    assert device.startswith("cuda:0")
    assert f"{torch.cuda.get_device_name(0)}, compute capability {major}.{minor}" in device
    assert all(versions[name][0].isdigit() for name in ("CUDA", "Triton", "NCCL", "cuda-bindings", "NVRTC"))
    assert ops["router"] == "Triton kernels" and "nccl" in ops["exchange"]
    assert f"sm_{major}{minor}" in ops["frozen, W4A16"]
    if major == 9:
        assert ops["experts, nvfp4"] == "Decoded backend, fp8 tensor cores"
        assert ops["experts, nvfp4_nvidia"] == "Nvidia backend, bf16 tensor cores"
