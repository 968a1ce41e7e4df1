"""The kernels of csrc/: on the GPU if there is one, and otherwise through tests/cuda_on_cpu."""

import functools
import itertools

import pytest
import torch

from moedist.quant import QTensor
from moedist.router import Routing, bitmap_to_indices
from moedist.runtime.gpu import Gpu
from moedist.runtime.kernels import driver
from moedist.w4a16 import gemm_kernel
from moedist.w4a16.gemm import dense_gemm, expand, routed_gemm
from moedist.w4a16.shapes import DENSE, ROUTED, dense_shape
from moedist.w4a16.slots import sum_slots
from moedist.w4a16.tiled import Tiled, to_tiles
from tests import cuda_on_cpu
from tests.sides import GPU, kernels, needs_gpu, same_bytes

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
TABLE_SHAPES, ROUTED_SHAPES = (
    sorted({shape for by_rows in table.values() for shape in by_rows.values()}) for table in (DENSE, ROUTED)
)
MATRICES = list(itertools.product(range(256, 2**16, 256), (1024, 4096, 8192, 32768)))
RULE_SHAPES = {dense_shape(tokens, *matrix, cuda_on_cpu.H100) for tokens in (8, 16) for matrix in MATRICES}
DENSE_SHAPES = sorted({*TABLE_SHAPES, *RULE_SHAPES})
SMALLEST_GPU = Gpu("RTX 4090", (8, 9), 48, 99 * 1024)


def each_shape(shapes):
    """As listed, and as the GPU with the least shared memory gets them."""
    shapes = sorted({*shapes, *(shape.within(SMALLEST_GPU) for shape in shapes)})
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "-".join(map(str, shape)))


def random_weights(matrices, rows, columns, device, scales=(0x30, 0x50)):
    """Tiles of random bytes, and their values in float64."""
    blocks = -(-columns // 16)
    codes = torch.randint(256, (matrices, rows, 8 * blocks), dtype=torch.uint8)
    scales, outer = (
        torch.randint(*scales, (matrices, rows, blocks), dtype=torch.uint8),
        torch.rand(matrices) / 99 + 1e-3,
    )
    values = QTensor(codes=codes, scales=scales, outer_scale=outer, outer="group", layout="plain").dequantize(
        torch.double
    )
    return Tiled(to_tiles(codes, scales).to(device), outer.to(device), rows, columns), values[..., :columns].to(device)


def assert_rounded(got, want):
    """Each value is within half a step of its dtype, but for float32's error, taken as 2⁻¹⁶ of its row's size."""
    assert got.shape == want.shape
    info = torch.finfo(got.dtype)
    half_step = want.abs().clamp_min(info.tiny).log2().floor().exp2() * info.eps / 2
    assert ((got.double() - want).abs() <= half_step + want.square().mean(-1, True).sqrt() / 2**16).all()


def check_dense(tokens, rows, columns, dtype, device, size=1):
    (w, values), x = random_weights(1, rows, columns, device), (size * torch.randn(tokens, columns)).to(device, dtype)
    bias = torch.randn(rows).to(device, dtype) if tokens % 2 else None
    assert_rounded(dense_gemm(x, w, bias), x.double() @ values[0].T + (0 if bias is None else bias))


def check_routed(index, experts, rows, columns, dtype, device):
    """Both forms. Experts that nobody chose have a NaN for their outer scale, and empty slots a row of NaN."""
    tokens, top_k = index.shape
    routing = Routing.from_indices(index.to(device), torch.rand(index.shape, device=device), experts)
    chosen = bitmap_to_indices(routing.bitmap, top_k).flatten()
    (w, values), bias = random_weights(experts, rows, columns, device), torch.randn(experts, rows).to(device, dtype)
    w.outer_scale[~torch.isin(torch.arange(experts, device=device), chosen)] = torch.nan
    x, real = torch.randn(tokens * top_k, columns).to(device, dtype), chosen >= 0

    def product(x):
        return torch.einsum("pk,enk->pen", x.double(), values)[range(len(x)), chosen] + bias[chosen]

    got = routed_gemm(x[:tokens], w, bias, routing.bitmap, top_k, None)
    assert_rounded(got[real], product(x[:tokens].repeat_interleave(top_k, 0))[real])
    x[~real] = torch.nan
    got = routed_gemm(x, w, bias, routing.bitmap, top_k, routing.weights)
    assert_rounded(got[real], (product(x) * routing.weights.view(-1, 1))[real])
    got[~real] = torch.nan
    want = torch.where(real[:, None], got, 0).double().view(tokens, top_k, rows).sum(1)
    assert_rounded(sum_slots(got.view(tokens, top_k, rows), routing.bitmap, experts), want)


def test_tiles_are_laid_out_as_documented_and_unpack_exactly():
    codes, scales = (torch.randint(1, 256, (2, 37, width), dtype=torch.uint8) for width in (2880 // 2, 2880 // 16))
    tiles = to_tiles(codes, scales)
    n, k = torch.arange(37)[:, None], torch.arange(2880)
    tile, i, j = tiles[:, n // 16, k // 128], n % 16, k % 128
    places = 64 * i + j // 2, 1024 + 16 * (i % 8) + 4 * (j // 32) + 2 * (i // 8) + j // 16 % 2
    assert torch.equal(tile[:, n, k, places[0]], codes[:, n, k // 2])
    assert torch.equal(tile[:, n, k, places[1]], scales[:, n, k // 16])
    assert tiles.count_nonzero() == codes.numel() + scales.numel()
    assert all(map(same_bytes, Tiled(tiles, None, 37, 2880).plain(), (codes, scales)))


@needs_gpu
def test_the_driver_compiles_the_ptx_for_a_gpu_that_nvrtc_does_not_know(monkeypatch):
    monkeypatch.setattr(driver, "_target", lambda _: "compute_80")
    monkeypatch.setattr(driver, "_loaded", functools.cache(driver._loaded.__wrapped__))
    with kernels() as device:
        check_dense(5, 272, 2880, torch.bfloat16, device)
        check_routed(torch.tensor([[0, 2], [1, 2]]), 4, 48, 256, torch.float16, device)


@pytest.mark.slow
@HALVES
def test_every_token_count_is_float64_but_for_the_last_rounding(dtype, device):
    for tokens in range(66):
        check_dense(tokens, *((272, 2880) if GPU else (24, 144)), dtype, device)


@pytest.mark.slow
@each_shape(DENSE_SHAPES)
def test_every_dense_shape_at_ragged_sizes(shape, monkeypatch):
    monkeypatch.setattr(gemm_kernel, "dense_shape", lambda *_: shape.within(driver.supported_gpu(device)))
    with kernels() as device:
        longer_than_the_stages = 128 * shape.sum_warps * shape.sum_blocks * (shape.stages + 1) + 40
        check_dense(shape.tokens - 1, shape.rows + 7, longer_than_the_stages, torch.bfloat16, device)
        check_dense(shape.tokens + 2, 5, 3, torch.bfloat16, device)


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_rule_shares_large_matrices_out_evenly(tokens):
    for rows, columns in MATRICES:
        shape = dense_shape(tokens, rows, columns, cuda_on_cpu.H100)
        blocks = -(-rows // shape.rows) * shape.sum_blocks
        assert rows * columns < 50e6 or blocks / (-(-blocks // 132) * 132) > 0.7, (rows, columns)
        assert dense_shape(tokens, rows, columns, SMALLEST_GPU).sum_blocks == 1


@pytest.mark.slow
@each_shape(ROUTED_SHAPES)
def test_every_routed_shape_with_an_expert_that_takes_several_passes(shape, monkeypatch):
    monkeypatch.setattr(gemm_kernel, "routed_shape", lambda *_: shape.within(driver.supported_gpu(device)))
    index = torch.randint(-1, 3, (shape.tokens + 3, 2))
    index[:, 0] = 4
    with kernels() as device:
        check_routed(index, 5, shape.rows + 7, 128 * shape.sum_warps + 40, torch.bfloat16, device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(0, 2, 4), (1, 1, 1), (1, 8, 128), (3, 4, 13), (40, 2, 300), (1024, 1, 70)]
)
def test_routed_products_find_their_tokens_in_the_bitmap(tokens, top_k, experts, device):
    check_routed(torch.randint(-(tokens > 1), experts, (tokens, top_k)), experts, 16, 32, torch.float16, device)


def test_a_row_with_too_many_bits_stays_in_its_own_slots():
    with kernels() as device:
        w, values = random_weights(5, 16, 32, device)
        x, bitmap = (
            torch.randn(3, 32).to(device, torch.half),
            torch.tensor([[0xFF], [0], [0b11101110]]).byte().to(device),
        )
        got = routed_gemm(x.repeat_interleave(2, 0), w, None, bitmap, 2, torch.ones(3, 2, device=device))
        sums = sum_slots(got.view(3, 2, 16), bitmap, 5)
    assert_rounded(got[[0, 1, 4, 5]], torch.cat([values[:2] @ x[0].double(), values[1:3] @ x[2].double()]))
    assert not sums[1].any()


@pytest.mark.slow
@HALVES
@pytest.mark.parametrize("arch", [900, 1000], ids=["bit arithmetic", "conversion instruction"])
def test_every_code_at_every_scale_decodes_exactly(arch, dtype, monkeypatch):
    codes = torch.arange(256, dtype=torch.uint8).view(4, 1, 64).expand(4, 127, 64).reshape(1, -1, 64)
    scales = ((torch.arange(4 * 127)[:, None] + 16 * torch.arange(8)) % 127).byte()[None]
    want = QTensor(codes=codes, scales=scales, outer_scale=None, outer=None, layout="plain").dequantize(dtype)
    with kernels() as device, monkeypatch.context() as patch:
        if arch == 1000 or not GPU:
            device = torch.device("cpu")
            cuda_on_cpu.install(patch, arch)
        w = Tiled(to_tiles(codes, scales).to(device), torch.ones(1, device=device), 4 * 127, 128)
        assert same_bytes(gemm_kernel.expand(w.tiles, None, *w[2:], dtype), want)
        got = gemm_kernel.dense_gemm(torch.eye(128, dtype=dtype, device=device), w, None)
    assert torch.equal(got.T.cpu(), want[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [(1, 5, 3), (3, 37, 656)])
def test_expanding_gives_the_dequantized_bytes(size, dtype, device):
    w, values = random_weights(*size, device, scales=(0, 0x7F))
    assert same_bytes(expand(*w, dtype), values.float().to(dtype))


@pytest.mark.parametrize("rows", [6, 44, 64])
def test_each_half_of_the_rows_may_have_its_own_outer_scale(rows, device):
    w, _ = random_weights(3, rows, 48, device)
    outer = (torch.rand(3, 2) * torch.tensor([1, 1e-2]) + 1e-3).to(device)
    w, bare = w._replace(outer_scale=outer), expand(w.tiles, None, rows, 48, torch.float32)
    values = bare.double() * outer.repeat_interleave(rows // 2, 1)[..., None]
    assert same_bytes(expand(*w, torch.float32), values.float())
    x, index = torch.randn(3, 48).to(device, torch.bfloat16), torch.tensor([[2], [0], [1]], device=device)
    bitmap = Routing.from_indices(index, torch.ones(3, 1, device=device), 3).bitmap
    assert_rounded(routed_gemm(x, w, None, bitmap, 1, None), (values[index[:, 0]] @ x.double()[..., None])[..., 0])
    assert_rounded(dense_gemm(x, Tiled(w.tiles[:1], outer[:1], rows, 48), None), x.double() @ values[0].T)


@pytest.mark.parametrize("size", [1e6, 1e30, 1e-25])
def test_bf16_activations_of_any_size_stay_right(size, device):
    check_dense(6, 32, 256, torch.bfloat16, device, size)


def test_nan_stays_in_its_token_and_x_may_lie_anywhere(device):
    w, values = random_weights(1, 16, 72, device)
    buffer = torch.randn(1 + 3 * 72).to(device, torch.bfloat16)
    for x in (buffer[1:].view(3, 72), buffer[1:].view(72, 3).T, buffer[:-1].view(3, 72)):
        buffer.normal_()
        x[1] = torch.nan
        y = dense_gemm(x, w, None)
        assert y[1].isnan().all()
        assert_rounded(y[::2], x[::2].double() @ values[0].T)
