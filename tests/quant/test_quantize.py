import pytest
import torch

from moedist.quant import quantize
from moedist.quant.encode import encode
from moedist.quant.encoded import Outputs
from moedist.quant.groups import make_groups
from tests import golden
from tests.sides import ends_of, error, kernel_and_twin, needs_gpu, same_bytes

SEED = torch.tensor([123456789, 987654321], dtype=torch.int32)


def wide_range(*shape):
    return (
        torch.randn(shape) * torch.randn(*shape[:-1], shape[-1] // 16).mul(3).exp().repeat_interleave(16, -1)
    ).bfloat16()


def test_worked_example(device):
    q = quantize(torch.tensor([[6, 3, -1.5, 0, -0.0] + [0] * 11], device=device), "nvfp4")
    assert (q.codes[0, :3].tolist(), q.scales.tolist()) == ([0x57, 0x0B, 0x08], [[0x7E]])
    assert q.outer_scale.item() == pytest.approx(1 / 448)


@pytest.mark.parametrize("layout", ["plain", "blocked"])
@pytest.mark.parametrize("outer", ["tensor", "row", "group"])
@pytest.mark.parametrize("stack", [False, True])
def test_kernel_writes_every_byte_that_the_twin_does(stack, outer, layout):
    x, offsets = wide_range(2, 130, 80), None
    if not stack:
        x, offsets = x.flatten(0, 1), ends_of([0, 1, 129, 0, 33])
        x[163:] = torch.nan
    got, want = kernel_and_twin(
        lambda *a: quantize(a[0], "nvfp4", outer=outer, offsets=a[1], layout=layout), x, offsets
    )
    for part in ("codes", "scales", "outer_scale"):
        assert same_bytes(getattr(got, part), getattr(want, part))
    # Half the widest step, 4 to 6, under a scale that was rounded up; or the whole of a block whose scale underflows.
    blocks = x.float().nan_to_num(0).unflatten(-1, (-1, 16))
    limit = blocks.abs().amax(-1, keepdim=True) / 6 * (1 + 1 / 16) + 6 * 2**-10 * got.row_scales()[..., None, None]
    assert ((got.dequantize().view_as(blocks) - blocks).abs() <= limit).all()


@pytest.mark.parametrize("operand", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("width", [48, 2880, 14336])
def test_kernel_matches_twin_with_noise_and_a_decoded_operand(width, operand):
    got, want = kernel_and_twin(encode, wide_range(3, width), Outputs("plain", operand), None, None, SEED)
    for part in ("codes", "scales", "outer_scale", "values"):
        assert same_bytes(getattr(got, part), getattr(want, part))


@golden.cases("quant", lambda case: case["kind"] == "nvfp4_1x16" and case["args"]["dtype"] == "bf16")
def test_the_operand_alone_rounds_ties_and_extremes_as_the_codes_do(case):
    x = golden.load(case)["x"]
    got, want = kernel_and_twin(encode, x, Outputs(operand=torch.bfloat16), None, x.abs().max().float())
    assert same_bytes(got.values, want.values)


def test_real_activations():
    x = golden.tensors_of("activations")["layer20.x"][:32]
    got, want = kernel_and_twin(lambda x: quantize(x, "nvfp4", outer="row"), x)
    assert same_bytes(got.codes, want.codes)
    assert error(got.dequantize(), x) < 0.1


def test_zeros_stay_zeros(device):
    x = torch.randn(3, 32, device=device)
    x[0, :16], x[1] = 0, 0
    back = quantize(x, "nvfp4", outer="row").dequantize()
    assert not back[x == 0].any()
    assert error(back, x) < 0.15


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_what_shares_its_outer_scale(value, device):
    x = torch.randn(4, 32, device=device)
    x[1, 20] = value

    def spoiled(**options):
        return quantize(x, "nvfp4", **options).dequantize().isnan().sum(1).tolist()

    assert spoiled(outer="row") == [0, 32, 0, 0]
    assert spoiled(outer="group", offsets=ends_of([2, 2], device)) == [32, 32, 0, 0]
    assert spoiled() == [32] * 4


def test_stochastic_rounding_is_unbiased_and_uncorrelated():
    x = torch.full((1024, 1024), 0.3)
    x[:, ::16] = 6
    noise = (quantize(x, "nvfp4", rounding="stochastic").dequantize() - x).view(1024, 64, 16)[..., 1:]
    deviation = (0.3 * 0.2) ** 0.5
    limit = 4.5 / noise.numel() ** 0.5
    assert noise.mean().abs() < limit * deviation
    for dim in range(3):
        for lag in (1, 2, 3, 4, 8):
            assert (noise * noise.roll(lag, dim)).mean().abs() < limit * deviation**2


def test_stochastic_rounding_follows_the_generator(device):
    x = torch.randn(8, 64, device=device)

    def draw(seed):
        torch.manual_seed(seed)
        return [quantize(x, "nvfp4", rounding="stochastic").codes.tolist() for _ in range(2)]

    first, second = draw(1)
    assert first != second
    assert draw(1) == [first, second]
    assert draw(2)[0] != first


@pytest.mark.parametrize("shape", [(0, 32), (0, 4, 32), (2, 0, 32)])
@pytest.mark.parametrize("layout", ["plain", "blocked"])
def test_empty_input(shape, layout, device):
    assert quantize(torch.empty(shape, device=device), "nvfp4", layout=layout).dequantize().shape == shape


@pytest.mark.parametrize("offsets", [[130, 130, 135], [50, 20, 900, -4, 7], [0], list(range(0, 300, 2))])
def test_tiles_cover_the_groups_and_stay_inside_the_buffer(offsets):
    got, want = kernel_and_twin(make_groups, torch.tensor(offsets, dtype=torch.int32), 300)
    torch.testing.assert_close(vars(got), vars(want), rtol=0, atol=0)
    covered = [(group, row) for group, start, end in got.tiles.tolist() for row in range(start, end)]
    assert covered == [(group, row) for group, rows in enumerate(got.slices()) for row in range(300)[rows]]
    assert got.tiles.max() <= 300


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 32), {"format": "fp4"}, "format='fp4'.*'nvfp4'"),
        ((4, 40), {}, "40 must be a multiple of 16.*32 or 48"),
        ((32,), {}, r"shape \(32,\)"),
        ((4, 32), {"outer": "column"}, "outer='column'.*'row'"),
        ((4, 32), {"outer": "group"}, "pass offsets"),
        ((4, 32), {"layout": "swizzled"}, "'blocked'"),
        ((4, 32), {"rounding": "up"}, "'stochastic'"),
        ((4, 32), {"scale_rounding": "floor"}, "scale_rounding='floor'"),
        ((4, 32), {"block_rows": 16}, "4 must be a multiple of 16"),
        ((16, 32), {"block_rows": 16, "outer": "row"}, "without outer='row'"),
        ((4, 32), {"offsets": torch.tensor([4])}, "torch.int32"),
        ((4, 32), {"offsets": [4]}, "int32 tensor"),
        ((4, 32), {"offsets": ends_of([3, -1])}, r"\[3, 2\].*never fall"),
        ((4, 32), {"offsets": ends_of([5])}, "from 0 to 4"),
        ((2, 4, 32), {"offsets": ends_of([2])}, "rows of a matrix"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(torch.ones(shape), **{"format": "nvfp4"} | options)


@needs_gpu
def test_offsets_beyond_int32():
    x = torch.randn(300_000, 7168, device="cuda", dtype=torch.bfloat16)
    q = quantize(x, "nvfp4", outer="row", offsets=ends_of([299_990, 10], "cuda"), layout="blocked")
    want = quantize(x[-10:].cpu(), "nvfp4", outer="row", layout="blocked")
    assert same_bytes(q.codes[-10:], want.codes)
    assert same_bytes(q.scales[300_032 * 448 :][: len(want.scales)], want.scales)
