"""Every kernel, compiled for every target. Nothing here runs a kernel."""

import json
import re

import pytest

from tests.processes import ROOT, python
from tests.sides import needs_triton

pytestmark = [needs_triton, pytest.mark.timeout(1800)]  # a target takes minutes with an empty Triton cache

# On sm_90, the most that any variant takes with Triton 3.6 or 3.8. Shared memory is in bytes.
COSTS = ("barriers", "shared", "registers", "instructions")
BUDGETS = {
    "activate": (0, 0, 29, 320),
    "activate_all": (0, 0, 32, 160),
    "activate_backward": (1, 16, 64, 300),
    "activate_backward_quantized": (0, 0, 154, 2360),
    "activate_quantized": (2, 8, 40, 700),
    "add_counts": (9, 512, 200, 2000),
    "add_runs": (4, 512, 38, 180),
    "balancing_losses": (21, 4096, 124, 720),
    "clear": (0, 0, 16, 60),
    "clear_tail": (0, 0, 32, 160),
    "columns_amax": (2, 16, 72, 820),
    "count": (7, 512, 128, 560),
    "decode_columns": (24, 512, 32, 620),
    "expert_capacity": (2, 16, 35, 340),
    "quantize_rows": (3, 128, 60, 620),
    "quantize_columns": (0, 0, 117, 2060),
    "quantize_stack": (8, 32, 128, 1900),
    "expand_into": (8, 20480, 120, 360),
    "low_rank_wgrad": (6, 59904, 90, 700),
    "shrink": (6, 69632, 104, 640),
    "untile": (0, 0, 32, 250),
    "untile_transposed": (9, 8192, 128, 2260),
    "fold_factors": (2, 64, 40, 400),
    "gate_gemm": (8, 106496, 235, 1760),
    "gather": (6, 512, 32, 300),
    "gather_slots": (0, 0, 16, 60),
    "permute": (0, 0, 32, 100),
    "gather_transposed": (19, 8192, 168, 1880),
    "group_amax": (2, 16, 40, 220),
    "losses_backward": (0, 0, 45, 380),
    "mark_heaviest": (11, 256, 80, 1060),
    "m_grouped_gemm_fp4": (9, 65536, 255, 1500),
    "m_grouped_gemm": (27, 230432, 223, 1324),
    "narrow": (1, 16, 31, 400),
    "outer_scales": (0, 0, 17, 180),
    "padded_ends": (1, 16, 13, 60),
    "place": (15, 8192, 182, 1060),
    "place_rows": (4, 2048, 56, 420),
    "repack": (0, 0, 60, 400),
    "row_amax": (4, 64, 56, 460),
    "sort_indices": (0, 0, 64, 460),
    "sum_groups": (5, 2048, 40, 180),
    "sum_parts": (0, 0, 30, 100),
    "sum_scores": (21, 1024, 56, 480),
    "k_grouped_gemm_fp4": (9, 65536, 209, 1720),
    "k_grouped_gemm": (28, 229440, 250, 2000),
    "count_by_rank": (9, 128, 32, 700),
    "place_by_rank": (21, 8192, 64, 1780),
    "pack_quantized": (2, 8, 48, 860),
    "pack_values": (0, 0, 32, 360),
    "sum_rows": (0, 0, 48, 620),
    "sum_slots": (2, 16, 29, 180),
    "sum_tiles": (20, 4096, 127, 720),
    "tiles": (23, 256, 72, 660),
    "top_k_forward": (0, 0, 63, 2420),
    "unchanged": (2, 64, 52, 620),
    "unpack": (1, 2048, 30, 240),
    "weigh": (0, 0, 38, 380),
    "weights_backward": (0, 0, 53, 420),
}
# Variants that do more work, by their workload. They must not loosen the budgets of the others.
LARGER = {
    ("k_grouped_gemm", "accumulation"): (32, 213048, 246, 2320),
    ("m_grouped_gemm", "adapters"): (30, 229408, 200, 960),
    ("quantize_rows", "four over six"): (0, 0, 72, 1500),
    ("quantize_stack", "four over six"): (11, 32, 80, 1960),
    ("activate_quantized", "four over six"): (0, 0, 76, 1590),
    ("activate_backward_quantized", "four over six"): (3, 8, 167, 2790),
    ("pack_quantized", "four over six"): (0, 0, 84, 1610),
}
# Where Triton 3.9 and its ptxas need more, by kernel, or by kernel and workload for those in LARGER.
SINCE_TRITON_3_9 = {
    "activate_backward_quantized": {"instructions": 2460},
    "add_counts": {"registers": 204},
    "count_by_rank": {"registers": 40},
    "decode_columns": {"registers": 37, "instructions": 630},
    "mark_heaviest": {"registers": 89},
    "place": {"registers": 184},
    "quantize_columns": {"registers": 132},
    "quantize_rows": {"instructions": 810},
    "quantize_stack": {"instructions": 1910},
    ("quantize_stack", "four over six"): {"instructions": 1970},
    "sum_tiles": {"registers": 128},
}
NATIVE, PLAIN = {"m_grouped_gemm_fp4", "k_grouped_gemm_fp4"}, {"m_grouped_gemm", "k_grouped_gemm", "gate_gemm"}
POINTER = {"m_grouped_gemm_pointer", "k_grouped_gemm_pointer"}  # never launched on sm_90, and so without a budget
EMULATED_LOADS = 10  # of MXFP4 on sm_90: the scales, and one operand's codes four bytes at a time
IN_FLOAT32 = ("float32", "float32 adapters")
WITHOUT_TMA = {"sm_80", "sm_86", "sm_89", "gfx942", "gfx950"}


def audit(target, folder, instruction, only_gemms=False):
    """The target's kernels, after the checks that all targets share."""
    python("scripts/audit_kernels.py", "--targets", target, "--json", folder / "audit.json")
    report = json.loads((folder / "audit.json").read_text())[target]
    assert report["recompiled"] == []
    names, by_tma = {kernel["name"] for kernel in report["kernels"]}, PLAIN - {"gate_gemm"}
    assert names & (POINTER | by_tma) == (POINTER if target in WITHOUT_TMA else by_tma)
    assert only_gemms or names >= BUDGETS.keys() - NATIVE - by_tma - {"narrow"}
    for kernel in report["kernels"]:
        name = kernel["name"]
        assert kernel["shared"] <= report["shared_limit"] and not kernel["float_atomics"], kernel
        if name in PLAIN | POINTER and kernel["workload"] not in IN_FLOAT32:  # NVIDIA's tensor cores would round that
            assert holds_only(instruction, kernel), kernel
        if name in NATIVE:
            assert loads_vectors(kernel, others=EMULATED_LOADS if target == "sm_90" else kernel["wide"] - 1), kernel
        elif name in PLAIN | POINTER:
            assert loads_vectors(kernel), kernel
        if name in POINTER:
            assert kernel["spills"] == 0, kernel
            assert target.startswith("gfx") or kernel["asynchronous"] == kernel["wide"], kernel
    return report["kernels"]


def loads_vectors(kernel, others=0):
    """Whether a GEMM's loop loads 16 bytes or more at a time, but for so many `others`, such as its block scales."""
    return kernel["wide"] > 0 and kernel["narrow"] <= others


def holds_only(instruction, kernel):
    return kernel["matrix"] and all(re.match(instruction, found) for found in kernel["matrix"])


def budget_of(kernel):
    import triton

    key = variant if (variant := (kernel["name"], kernel["workload"])) in LARGER else kernel["name"]
    newer = SINCE_TRITON_3_9 if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9) else {}
    return dict(zip(COSTS, (BUDGETS | LARGER)[key], strict=True)) | newer.get(key, {})


def test_every_kernel_has_a_budget():
    source = "".join(path.read_text() for path in (ROOT / "moedist").rglob("*.py"))
    assert sorted(re.findall(r"^@kernel.*\ndef (\w+)_kernel", source, re.MULTILINE)) == sorted({*BUDGETS, *POINTER})


@pytest.mark.slow
def test_a_loop_of_narrow_loads_is_caught():
    nvidia, amd = json.loads(python("-m", "tests.runtime.narrow_loops"))
    for found, threads in ((nvidia, 64), (amd, 128)):
        assert [way for way, loads in found.items() if loads_vectors(loads)] == ["aligned"]
        assert found["descriptor"]["narrow"] == found["odd stride"]["narrow"] == 32 * 32 // threads
    assert nvidia["aligned"]["asynchronous"] == nvidia["aligned"]["wide"]


@pytest.mark.slow
def test_on_hopper_every_kernel_keeps_its_budget_and_none_spills(tmp_path):
    kernels = audit("sm_90", tmp_path, "wgmma")
    assert {kernel["name"] for kernel in kernels} == BUDGETS.keys()
    for kernel in kernels:
        budget = budget_of(kernel)
        assert kernel["spills"] == 0 and all(kernel[cost] <= budget[cost] for cost in COSTS), (kernel, budget)
        assert not kernel["serialized"], kernel
        if kernel["name"] in ("quantize_rows", "gather") and kernel["workload"] in ("nvfp4", "nvfp4_fp8grad", "mxfp4"):
            assert kernel["shared"] <= 8, kernel  # two warps' amax, and no values


@pytest.mark.slow
@pytest.mark.other_target
def test_ampere_needs_no_fp8(tmp_path):
    assert not any(kernel["name"] in NATIVE for kernel in audit("sm_80", tmp_path, r"mma\.sync.*bf16"))


@pytest.mark.slow
@pytest.mark.other_target
@pytest.mark.parametrize("target", ["sm_86", "sm_89", "gfx942"])
def test_the_gemms_fit_gpus_with_little_shared_memory(target, tmp_path):
    kernels = audit(target, tmp_path, r"mma\.sync|v_mfma", only_gemms=True)
    fp8 = [kernel for kernel in kernels if kernel["name"] in POINTER and holds_only(r".*e4m3\.e4m3", kernel)]
    assert {kernel["name"] for kernel in fp8} == (POINTER if target == "sm_89" else set())


@pytest.mark.slow
@pytest.mark.other_target
@pytest.mark.parametrize(
    ("target", "plain", "native", "formats"),
    [
        ("sm_100", "tcgen05", r"tcgen05\.mma.*kind::mxf4.*block_scale", ["nvfp4", "mxfp4"]),
        ("sm_120", r"mma\.sync", r"mma\.sync.*block_scale.*e2m1\.e2m1", ["nvfp4", "mxfp4"]),
        ("gfx950", "v_mfma", r"v_mfma_scale.*f8f6f4", ["mxfp4"]),
    ],
    ids=["sm_100", "sm_120", "gfx950"],
)
def test_fp4_gemms_hold_the_block_scaled_instruction(target, plain, native, formats, tmp_path):
    kernels = [kernel for kernel in audit(target, tmp_path, plain) if kernel["name"] in NATIVE]
    wanted = {(name, f"{format}, fp4") for name in NATIVE for format in formats}
    wanted |= {("k_grouped_gemm_fp4", "accumulation")} if "nvfp4" in formats else set()
    assert {(kernel["name"], kernel["workload"]) for kernel in kernels} == wanted
    assert all(holds_only(native, kernel) for kernel in kernels), kernels
