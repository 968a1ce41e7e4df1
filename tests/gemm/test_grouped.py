import contextlib

import pytest
import torch

from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Operand
from tests.sides import GPU, ends_of, error, kernels, needs_gpu, without_tma

FP8 = torch.float8_e4m3fn
# One rounding of the result, and for e4m3 the tensor cores' short accumulator as well.
LIMIT = {torch.float32: 1e-6, torch.float16: 3e-4, torch.bfloat16: 2e-3, FP8: 3e-3}
SIZES = [8, 0, 40, 133, 1]


@pytest.fixture(params=["reference", "pointers", "kernel"])
def device(request):
    """As elsewhere, and also on the kernels for GPUs without TMA."""
    if request.param == "reference":
        yield torch.device("cpu")
    else:
        with without_tma() if request.param == "pointers" else contextlib.nullcontext(), kernels() as device:
            yield device


def with_nan_tail(width, dtype, device):
    rows = torch.randn(sum(SIZES) + 50, width, device=device)
    rows[sum(SIZES) :] = torch.nan
    return rows.to(dtype)


def tiled(rows, groups):
    """The layout of `gather_transposed`, with NaN in the spare tiles."""
    tiles = torch.full((len(groups.tiles) * 128, rows.shape[1]), torch.nan, device=rows.device)
    live = int(groups.ends[-1])
    tiles[: int(groups.tile_ends[-1]) * 128] = 0
    tiles[groups.padded_rows()[:live]] = rows[:live].float()
    return tiles.unflatten(0, (-1, 128)).mT.contiguous().to(rows.dtype)


@pytest.mark.parametrize(
    ("dtype", "n", "k", "transposed"),
    [
        (FP8, 160, 288, False),
        (FP8, 32, 32, False),
        (torch.bfloat16, 256, 128, True),
        (torch.bfloat16, 141, 75, False),
        (torch.bfloat16, 288, 96, False),
        (torch.bfloat16, 288, 96, True),
        (torch.float16, 14, 20, True),
        (torch.float32, 70, 37, False),
    ],
)
def test_multiply_rows(dtype, n, k, transposed, device):
    a, b = with_nan_tail(k, dtype, device), torch.randn(5, n, k, device=device).to(dtype)
    b = b.mT.contiguous().mT if transposed else b
    groups = make_groups(ends_of(SIZES, device), len(a))
    row, factor, group = (torch.rand(size, device=device) + 0.5 for size in (len(a), len(a), 5))
    got = m_grouped_gemm(Operand(a, row), Operand(b, group), groups, torch.bfloat16 if dtype == FP8 else dtype, factor)
    for g, rows in enumerate(groups.slices()):
        want = a[rows].double() @ b[g].double().T * (row * factor)[rows, None] * group[g] * (64 if dtype == FP8 else 1)
        assert error(got[rows], want) < LIMIT[dtype] * (1.5 if SIZES[g] < 10 else 1)  # few values scatter more


@pytest.mark.parametrize(
    ("dtype", "n", "k", "tiles"),
    [
        (FP8, 160, 288, True),
        (torch.bfloat16, 128, 256, True),
        (torch.bfloat16, 256, 128, False),
        (torch.bfloat16, 160, 96, True),
        (torch.bfloat16, 160, 288, False),
        (torch.float16, 14, 20, False),
        (torch.float32, 70, 37, False),
    ],
)
def test_sum_outer_products(dtype, n, k, tiles, device):
    a, b = with_nan_tail(n, dtype, device), with_nan_tail(k, dtype, device)
    groups, scale = make_groups(ends_of(SIZES, device), len(a)), torch.rand(5, device=device) + 0.5
    left, right = (tiled(a, groups), tiled(b, groups)) if tiles else (a, b)
    got = k_grouped_gemm(Operand(left, scale), Operand(right), groups, torch.float32, 0.25)
    for g, rows in enumerate(groups.slices()):
        want = a[rows].double().T @ b[rows].double() * scale[g] * (16 if dtype == FP8 else 0.25)
        assert error(got[g], want) < (1e-3 if dtype == FP8 else 1e-6)

    earlier = torch.randn_like(got) * got.std()
    for result in (torch.float32, torch.bfloat16):
        total = k_grouped_gemm(Operand(left, scale), Operand(right), groups, result, 0.25, earlier.clone())
        assert error(total, (got + earlier).to(result)) < (1e-7 if result == torch.float32 else 1e-4)  # rounded once


def test_slices_of_wider_buffers_with_a_bias_and_a_scale_per_column(device):
    """The slices are aligned, and so are read in place, with NaN right beside them."""

    def fenced(*shape):
        buffer = torch.full((*shape[:-1], 160), torch.nan, device=device, dtype=torch.float16)
        return buffer[..., 8 : 8 + shape[-1]].copy_(torch.randn(shape))

    rows, n, k = sum(SIZES), 133, 75
    x, dy, groups = fenced(rows, k), fenced(rows, n), make_groups(ends_of(SIZES, device), rows)
    scale, bias, factor = (torch.randn(shape, device=device) for shape in ((5, n), (5, n), (rows,)))
    for weight in (fenced(5, n, k), fenced(5, k, n).mT):
        got = m_grouped_gemm(Operand(x), Operand(weight, scale), groups, torch.float32, factor, bias)
        sums = [x[part].double() @ weight[g].double().T * scale[g] + bias[g] for g, part in enumerate(groups.slices())]
        assert error(got, torch.cat(sums) * factor[:, None]) < LIMIT[torch.float32]
    want = torch.stack([dy[part].double().T @ x[part].double() for part in groups.slices()])
    assert error(k_grouped_gemm(Operand(dy), Operand(x), groups, torch.float32), want) < LIMIT[torch.float32]


@pytest.mark.parametrize("path", [without_tma, contextlib.nullcontext], ids=["pointers", "kernel"])
def test_a_long_fp8_sum_does_not_drift(path):
    rows = 65536 if GPU else 4500
    with path(), kernels() as device:
        a, b = ((torch.randn(rows, 256, device=device) + 0.5).mul(40).to(FP8) for _ in range(2))
        groups = make_groups(ends_of([rows], device), rows)
        got = k_grouped_gemm(Operand(tiled(a, groups)), Operand(tiled(b, groups)), groups, torch.float32)
    assert error(got[0], a.double().T @ b.double() * 64) < (0.01 if GPU else 1e-6)


@needs_gpu
@pytest.mark.parametrize("k", [768, 7168, 28672])
def test_fp8_products_of_zero_mean_operands_at_the_longest_sums(k):
    a, b = torch.randn(512, k, device="cuda").mul(40).to(FP8), torch.randn(1, 512, k, device="cuda").mul(40).to(FP8)
    got = m_grouped_gemm(Operand(a), Operand(b), make_groups(ends_of([512], "cuda"), 512), torch.bfloat16)
    assert error(got, a.double() @ b[0].double().T * 64) < 0.005
