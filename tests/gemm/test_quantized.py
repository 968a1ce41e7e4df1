"""GEMMs on `QTensor`s: decoded, on FP4 instructions, and as torch's arguments."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

from moedist.gemm import block_scaled, grouped_mm, matmul, scaled_grouped_mm_arguments, self_check
from moedist.quant import quantize
from moedist.quant.formats import MXFP4, NVFP4
from moedist.runtime import gpu
from moedist.runtime.gpu import NO_GPU
from tests.gemm import emulator
from tests.rounded import through_e4m3
from tests.sides import GPU, ends_of, error, kernels, move, needs_gpu, references, same_bytes, skip_without_fp4

SIZES, ROWS, N, K = [8, 40, 0, 133, 1], 232, 160, 96
LIVE = sum(SIZES)
each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
each_product = pytest.mark.parametrize("product", ["rows", "columns"])


def exactly(q):
    return q.dequantize(torch.float64)


@references()
def operands(product, format, layout, outer="group", device="cpu", scale=1.0, values=exactly):
    """Two QTensors, made on the CPU, and their product in float64."""
    x, dy = (torch.randn(ROWS, width) * torch.randn(ROWS, 1).exp() * scale for width in (K, N))
    x[LIVE:] = dy[LIVE:] = torch.nan
    options = {"format": format, "layout": layout, "outer": outer if format == "nvfp4" else None}
    if product == "rows":
        a = quantize(x, offsets=ends_of(SIZES), **options)
        b = quantize(torch.randn(5, N, K) * torch.randn(5, N, 1).exp(), **options)
        left, right = values(a), values(b)
        want = torch.cat(
            [*(left[rows] @ right[g].T for g, rows in enumerate(a.groups.slices())), torch.zeros(ROWS - LIVE, N)]
        )
    else:
        a, b = (quantize(part, offsets=ends_of(SIZES), transpose=True, hadamard=True, **options) for part in (dy, x))
        left, right = (values(q).tensor_split(a.offsets.tolist(), 1)[:-1] for q in (a, b))
        want = torch.stack([one @ other.T for one, other in zip(left, right, strict=True)])
        assert error(want[3], dy[48:181].double().T @ x[48:181].double()) < 0.25  # the rotation cancels
    return move(a, device), move(b, device), want


def close_in_every_group(got, want, limit):
    parts = (side.tensor_split(ends_of(SIZES).tolist()) if side.ndim == 2 else side for side in (got, want))
    return all(error(*pair) < limit for pair in zip(*parts, strict=True))


@each_product
@each_format
@pytest.mark.parametrize(
    ("choice", "layout", "outer"),
    [
        ("bf16", "aiter", "tensor"),
        ("bf16", "blocked", "row"),
        ("fp8", "blocked", "group"),
        ("fp4", "plain", "tensor"),
        ("fp4", "blocked", "row"),
        ("fp4", "aiter", "group"),
    ],
)
def test_grouped_mm(choice, layout, outer, format, product, device):
    skip_without_fp4(device, choice, format)
    outer = "group" if (outer, product) == ("row", "columns") else outer
    a, b, want = operands(
        product, format, layout, outer, device, values=through_e4m3 if (choice, format) == ("fp8", "nvfp4") else exactly
    )
    got = grouped_mm(a, b, matmul=choice)
    assert got.dtype == torch.bfloat16
    assert error(got, want) < 2e-3
    assert close_in_every_group(got, want, 3e-3)


@pytest.mark.slow
@each_product
@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_mxfp4_of_any_size_fits_e4m3(scale, product, device):
    a, b, want = operands(product, "mxfp4", "blocked", device=device, scale=scale)
    assert close_in_every_group(grouped_mm(a, b, matmul="fp8"), want, 3e-3)


@pytest.mark.parametrize(
    ("choice", "format"), [("bf16", "nvfp4"), ("fp8", "mxfp4"), ("fp4", "mxfp4"), ("fp4", "nvfp4")]
)
def test_a_width_of_2880_and_a_block_that_is_not_finite(choice, format, device):
    skip_without_fp4(device, choice, format)
    x, given = torch.randn(3, 2880), {"outer_scale": torch.tensor(0.01)} if format == "nvfp4" else {}
    x[1, 2879] = torch.inf
    with references():
        a = quantize(x, format, offsets=ends_of([0, 3]), layout="blocked", **given)
        b = quantize(torch.randn(2, 16, 2880), format, layout="blocked")
    got = grouped_mm(move(a, device), move(b, device), matmul=choice)
    assert got[1].isnan().all()
    assert error(got[::2], a.dequantize()[::2] @ b.dequantize()[1].T) < 3e-3


@pytest.mark.parametrize("choice", ["bf16", "fp8", "fp4"])
def test_an_empty_group_gives_zeros_even_if_the_outer_scale_is_nan(choice, device):
    skip_without_fp4(device, choice, "nvfp4")
    x = torch.full((40, 16), torch.inf, device=device)
    a = quantize(x, "nvfp4", offsets=ends_of([40, 0], device), layout="blocked", transpose=True)
    busy, idle = grouped_mm(a, a, matmul=choice)
    assert busy.isnan().all() and not idle.any()


def test_a_transpose_with_other_groups_is_not_read_past_its_end():
    """Only the CPU refuses it."""
    a, b = (ones(1024, 16, format="mxfp4", sizes=sizes, transpose=True) for sizes in ([0, 1024], [1024, 0]))
    with kernels() as device:
        fenced = torch.cat([b.scales, torch.full_like(b.scales, 0xFF)]).to(device)
        b = replace(move(b, device), scales=fenced[: len(b.scales)])
        assert block_scaled.k_grouped_gemm_fp4(move(a, device), b, torch.float32).isfinite().all()


@each_product
@pytest.mark.parametrize(
    ("format", "outer"), [("nvfp4", "tensor"), ("nvfp4", "group"), ("nvfp4", "row"), ("mxfp4", None)]
)
def test_torch_s_arguments(format, outer, product):
    a, b, want = operands(product, format, "blocked", "group" if outer == "row" else outer)
    if (outer, product) == ("row", "rows"):
        factors = torch.rand(ROWS) + 0.5
        a, want = replace(a, outer="row", outer_scale=a.row_scales() * factors), want * factors[:, None]
    arguments, factor = scaled_grouped_mm_arguments(a, b)
    assert (
        arguments["mat_a"].data_ptr() == a.codes.data_ptr()
        and arguments["scale_b"][0].data_ptr() == b.scales.data_ptr()
    )
    got = emulator.scaled_grouped_mm(**arguments) * (1 if factor is None else factor)
    assert got.isnan().flatten(1).any(1).nonzero().flatten().tolist() == (
        [2] if got.ndim == 3 else [*range(LIVE, ROWS)]
    )
    assert error(got.nan_to_num(0), want) < 1e-6
    if torch.__version__ >= "2.14":  # the first with a meta kernel
        out = torch.nn.functional.scaled_grouped_mm(**{name: move(value, "meta") for name, value in arguments.items()})
        assert (out.shape, out.dtype) == (want.shape, torch.bfloat16)


@pytest.mark.skipif(not GPU or torch.cuda.get_device_capability()[0] < 10, reason="needs a GPU with FP4 instructions")
def test_torch_s_own_kernel_takes_the_arguments_on_10_x_and_refuses_later_gpus():
    a, b, want = operands("rows", "nvfp4", "blocked", device="cuda")
    refused = torch.cuda.get_device_capability()[0] != 10
    with pytest.raises(ValueError, match="compute capability") if refused else nullcontext():
        got = torch.nn.functional.scaled_grouped_mm(**scaled_grouped_mm_arguments(a, b)[0])
        assert error(got[:LIVE], want[:LIVE]) < 4e-3


@pytest.fixture
def blackwell(monkeypatch):
    """The CPU's references pose as a GPU for which "auto" takes FP4."""
    monkeypatch.setattr(gpu, "describe", lambda _: NO_GPU._replace(capability=(10, 0)))
    caches = matmul._trusted, matmul._warn_of_decoding, self_check.native_failure
    for cached in caches:
        cached.cache_clear()
    yield monkeypatch
    for cached in caches:
        cached.cache_clear()


def fails_to_compile(*_):
    raise RuntimeError("PassManager::run failed")


def swaps_two_scales(a, b, dtype, real=block_scaled.k_grouped_gemm_fp4):
    return real(replace(a, scales=a.scales.view(-1, 2).flip(1).flatten()), b, dtype)


@pytest.mark.parametrize(
    ("name", "broken", "message"),
    [("m_grouped_gemm_fp4", fails_to_compile, "PassManager"), ("k_grouped_gemm_fp4", swaps_two_scales, "differs")],
)
def test_after_a_failed_self_check_auto_warns_once_and_decodes_and_fp4_raises(
    name, broken, message, blackwell, recwarn
):
    a, b, _ = operands("rows", "nvfp4", "blocked")
    blackwell.setattr(block_scaled, name, broken)
    for _ in range(2):
        assert same_bytes(grouped_mm(a, b), grouped_mm(a, b, matmul="fp8"))
        with pytest.raises(RuntimeError, match=f"self-check.*{message}.*matmul='auto'"):
            grouped_mm(a, b, matmul="fp4")
    assert [message in str(warning.message) for warning in recwarn] == [True]


def test_after_a_passed_self_check_auto_takes_fp4_and_no_random_state_was_drawn(blackwell, recwarn):
    (a, b, _), state = operands("rows", "nvfp4", "blocked"), torch.get_rng_state()
    assert same_bytes(grouped_mm(a, b), block_scaled.m_grouped_gemm_fp4(a, b, torch.bfloat16))
    assert torch.equal(torch.get_rng_state(), state) and not recwarn


@pytest.mark.parametrize(("version", "native"), [("3.6.0", False), ("3.8.0", True), ("3.10.0+git1234", True)])
def test_on_12_1_an_older_triton_makes_auto_warn_once_and_decode_and_fp4_raise(version, native, blackwell, recwarn):
    blackwell.setattr(pytest.importorskip("triton"), "__version__", version)
    blackwell.setattr(gpu, "describe", lambda _: NO_GPU._replace(capability=(12, 1)))
    on = partial(matmul.Matmul.on, torch.device("cuda"))
    assert not on("fp8", NVFP4).native and not on("auto", None).native and on("fp4", MXFP4).native and not recwarn
    assert on("auto", NVFP4) == on("auto", MXFP4) == matmul.Matmul("auto", native, torch.float8_e4m3fn)
    assert ["need Triton 3.8" in str(warning.message) for warning in recwarn] == ([] if native else [True])
    with nullcontext() if native else pytest.raises(ValueError, match=r"Triton 3\.8 .* is 3\.6\.0; .*use 'auto'"):
        assert on("fp4", NVFP4).native


@pytest.mark.slow
def test_the_kernels_pass_the_self_check():
    with kernels() as device:
        assert self_check.native_failure.__wrapped__(MXFP4 if GPU else NVFP4, "blocked", device) is None


@needs_gpu
@pytest.mark.skipif(GPU and torch.cuda.get_device_capability()[0] >= 10, reason="this GPU has FP4 instructions")
def test_nvfp4_instructions_are_refused_on_a_gpu_without_them():
    with pytest.raises(ValueError, match=r"10.x or 12.x.*use 'auto'"):
        grouped_mm(*operands("rows", "nvfp4", "blocked", device="cuda")[:2], matmul="fp4")


def ones(*shape, format="nvfp4", sizes=None, **options):
    return quantize(torch.ones(shape), format, offsets=sizes and ends_of(sizes), **{"layout": "blocked"} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grouped_mm(torch.ones(4, 32), ones(2, 16, 32)), "a is a Tensor"),
        (lambda: grouped_mm(ones(4, 32), ones(2, 16, 32)), "offsets="),
        (lambda: grouped_mm(ones(4, 32, sizes=[1, 1, 2]), ones(2, 16, 32)), r"must be \[3, N, 32\]"),
        (lambda: grouped_mm(ones(4, 32, sizes=[4]), ones(1, 16, 32), matmul="int8"), "matmul='int8'.*'fp8'"),
        (lambda: grouped_mm(ones(4, 32, sizes=[4]), ones(1, 16, 32, format="mxfp4")), "a.format is nvfp4"),
        (lambda: grouped_mm(ones(4, 32, sizes=[4]), ones(1, 32, 16, transpose=True, hadamard=True)), "rotated"),
        (lambda: grouped_mm(ones(4, 32, sizes=[4], transpose=True), ones(1, 16, 32)), "transpose=True"),
        (lambda: grouped_mm(*(ones(4, 32, sizes=[n], transpose=True) for n in (3, 4))), "same offsets"),
        (lambda: scaled_grouped_mm_arguments(ones(4, 32, sizes=[4]), ones(1, 16, 32, layout="plain")), "'blocked'"),
        (lambda: scaled_grouped_mm_arguments(ones(4, 32, sizes=[4]), ones(1, 16, 32, outer="row")), "per row"),
        (lambda: scaled_grouped_mm_arguments(ones(4, 48, sizes=[4]), ones(1, 16, 48)), "K=48"),
        (lambda: scaled_grouped_mm_arguments(ones(4, 32, sizes=[4]), ones(1, 8, 32)), "N=8"),
        (lambda: scaled_grouped_mm_arguments(ones(4, 32, sizes=[0] * 1025), ones(1025, 16, 32)), "at most 1024"),
    ],
)
def test_operands_that_do_not_fit_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
