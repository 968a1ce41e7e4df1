import itertools

import pytest
import torch

from moedist.quant import quantize
from moedist.quant.formats import FORMATS, NVFP4
from moedist.quant.groups import make_groups
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs
from moedist.quant.rows import quantize_rows
from tests import golden
from tests.sides import BEST_DEVICE, all_same, ends_of, error, kernel_and_reference, needs_gpu, same_bytes

SEED = torch.tensor([123456789, 987654321], dtype=torch.int32)


def wide_range(*shape):
    return (
        torch.randn(shape) * torch.randn(*shape[:-1], shape[-1] // 16).mul(3).exp().repeat_interleave(16, -1)
    ).bfloat16()


def test_worked_example(device):
    q = quantize(torch.tensor([[6, 3, -1.5, 0, -0.0] + [0] * 11], device=device), "nvfp4")
    assert (q.codes[0, :3].tolist(), q.scales.tolist()) == ([0x57, 0x0B, 0x08], [[0x7E]])
    assert q.outer_scale.item() == pytest.approx(1 / 448)


@pytest.mark.parametrize("layout", ["plain", "blocked", "aiter"])
@pytest.mark.parametrize("outer", ["tensor", "row", "group"])
@pytest.mark.parametrize("stack", [False, True])
def test_kernel_writes_every_byte_that_the_reference_does(stack, outer, layout):
    x, offsets = wide_range(2, 130, 80), None
    if not stack:
        x, offsets = x.flatten(0, 1), ends_of([0, 1, 129, 0, 33])
        x[163:] = torch.nan
    got, want = kernel_and_reference(
        lambda *a: quantize(a[0], "nvfp4", outer=outer, offsets=a[1], layout=layout), x, offsets
    )
    for part in ("codes", "scales", "outer_scale"):
        assert same_bytes(getattr(got, part), getattr(want, part))
    # Half the widest step, 4 to 6, under a scale that was rounded up; or the whole of a block whose scale underflows.
    blocks = x.float().nan_to_num(0).unflatten(-1, (-1, 16))
    limit = blocks.abs().amax(-1, keepdim=True) / 6 * (1 + 1 / 16) + 6 * 2**-10 * got.row_scales()[..., None, None]
    assert ((got.dequantize().view_as(blocks) - blocks).abs() <= limit).all()


@pytest.mark.parametrize("operand", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("width", "format"), [(48, "nvfp4"), (2880, "nvfp4"), (14336, "nvfp4"), (2880, "mxfp4"), (2880, "e4m3")]
)
def test_kernel_matches_reference_with_noise_and_a_decoded_operand(width, format, operand):
    got, want = kernel_and_reference(
        quantize_rows, wide_range(3, width), Outputs("plain", operand, FORMATS[format]), None, None, SEED
    )
    for part in ("codes", "scales", "outer_scale", "values"):
        assert same_bytes(getattr(got, part), getattr(want, part))


@golden.cases("quant", lambda case: case["kind"] == "nvfp4_1x16" and case["args"]["dtype"] == "bf16")
def test_the_operand_alone_rounds_ties_and_extremes_as_the_codes_do(case):
    x = golden.load(case)["x"]
    got, want = kernel_and_reference(
        quantize_rows, x, Outputs(operand=torch.bfloat16), None, Outer.of(x.abs().max().float(), NVFP4)
    )
    assert same_bytes(got.values, want.values)


@pytest.mark.parametrize("layout", ["plain", "blocked", "aiter"])
@pytest.mark.parametrize("sizes", [None, [1, 0, 129]])
def test_mxfp4_kernel_writes_every_byte_that_the_reference_does(sizes, layout):
    x = wide_range(140, 160) if sizes else wide_range(2, 70, 160)
    x.view(-1)[[3, 200, 400]] = x.new_tensor([torch.nan, torch.inf, -torch.inf])  # a cast may set a NaN's sign
    x.view(-1)[640:672] = 0
    got, want = kernel_and_reference(
        lambda *a: quantize(a[0], "mxfp4", offsets=a[1], layout=layout), x, sizes and ends_of(sizes)
    )
    assert same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)
    assert got.outer_scale is None
    assert (got.plain_scales().flatten() == 255).nonzero().flatten().tolist() == [0, 6, 12]
    assert got.dequantize().isnan().sum() == 3 * 32


@pytest.mark.parametrize(
    "options", [{"outer": "row"}, {"outer": "group", "layout": "blocked"}, {"block_rows": 16}, {"outer_scale": 0.5}]
)
def test_four_over_six_kernel_matches_reference_at_extremes_too(options):
    x = wide_range(2, 48, 80).float() * torch.tensor([1, 1e-30, 1e30] * 16)[:, None] ** ("outer" in options)
    x[0, :2, :16] = torch.tensor([6, 4, 3, 2, 1, 0, -0.0, 0] * 2)
    x[0, 3, 16:32] = 0
    if options == {"outer": "row"}:
        x[1, 5, 7], x[1, 6, 70] = torch.nan, torch.inf
    given = [torch.tensor(options["outer_scale"])] if "outer_scale" in options else [None]
    got, want = kernel_and_reference(
        lambda x, scale: quantize(x, "nvfp4", four_over_six=True, **options | {"outer_scale": scale}), x, *given
    )
    assert got.format == "nvfp4" and same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)


def test_four_over_six_kernel_decides_as_the_reference_where_the_errors_all_but_tie():
    """Each row has one block, which bisection has moved to where the choice flips."""

    def scales(blocks):
        return quantize(blocks, "nvfp4", outer_scale=torch.tensor(1e-3), four_over_six=True).scales

    low, high = torch.rand(2, 192, 16) * 0.9
    low[:, 0] = high[:, 0] = 0.93
    flips = (scales(low) != scales(high))[:, 0]
    low, high = low[flips], high[flips]
    for _ in range(30):
        middle = (low + high) / 2
        same = scales(middle) == scales(low)
        low, high = middle.where(same, low), high.where(same, middle)
    x = torch.nn.functional.pad(torch.cat([low, high]), (0, 2048 - 16))
    got, want = kernel_and_reference(
        lambda x, scale: quantize(x, "nvfp4", outer_scale=scale, four_over_six=True), x, torch.tensor(1e-3)
    )
    assert len(low) > 50 and same_bytes(got.scales, want.scales)


def test_four_over_six_kernel_rounds_as_the_reference_beside_ties_and_where_its_step_doubles():
    """The other values of a block leave no doubt about the choice, and make its scale 1."""
    places = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 3.5**0.5, 19.5**0.5])
    probes = (
        (places.view(torch.int32)[:, None] + torch.arange(-16, 16, dtype=torch.int32)).view(torch.float32).flatten()
    )
    others = torch.tensor([[6, 4, 1, -2, 4] * 3, [4, 3, 0.5, -3, 1.5] * 3])
    x = torch.stack([torch.cat([probes[:, None], each.expand(len(probes), 15)], 1) for each in others])
    x[1, :, 0].clamp_(max=4)
    x = torch.cat([x, -x], 2).flatten(0, 1)
    got, want = kernel_and_reference(
        lambda x, scale: quantize(x, "nvfp4", outer_scale=scale, four_over_six=True), x, torch.tensor(1.0)
    )
    assert same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)


def test_four_over_six_kernel_saturates_where_a_block_s_scale_is_subnormal_or_the_largest():
    """Each row has one such block, so that no other makes its program follow the reference."""
    largest = 6 * torch.cat([torch.linspace(0.3, 3, 24) * 2.0**-9, torch.linspace(430, 700, 8)])
    x = torch.zeros(32, 2048)
    x[:, 0], x[:, 1:16] = largest, largest[:, None] * (2 * torch.rand(32, 15) - 1)
    x[:, -1] = 1536
    x[24:, -1] = 0
    for rows, options in ((x[:24], {"outer": "row"}), (x[24:], {"outer_scale": torch.tensor(1.0)})):
        got, want = kernel_and_reference(
            lambda x, given: quantize(x, "nvfp4", four_over_six=True, **given), rows, options
        )
        assert same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)


def test_four_over_six_has_less_error_in_every_block_than_six_alone():
    x = torch.randn(64, 256)
    chosen = quantize(x, "nvfp4", four_over_six=True)
    six = quantize(x, "nvfp4", outer_scale=chosen.outer_scale)
    ours, theirs = ((q.dequantize(torch.float64) - x).view(-1, 16).square().sum(1) for q in (chosen, six))
    assert (ours <= theirs * (1 + 1e-5)).all() and ours.sum() < 0.9 * theirs.sum()


@pytest.mark.parametrize("options", [{"format": "mxfp4"}, {"rounding": "stochastic"}, {"transpose": True}])
def test_four_over_six_is_for_nvfp4_rows_rounded_to_nearest(options):
    with pytest.raises(ValueError, match=f"four_over_six=True cannot go with {next(iter(options))}"):
        quantize(torch.randn(32, 32), **{"format": "nvfp4"} | options, four_over_six=True)


def test_aiter_s_layout_by_its_formula():
    x = wide_range(2, 70, 320)
    plain, got = quantize(x, "mxfp4").scales, quantize(x, "mxfp4", layout="aiter").scales
    want = torch.zeros(2, 256 * 16, dtype=torch.uint8)
    for r, c in itertools.product(range(70), range(10)):
        at = (r // 32) * 32 * 16 + (c // 8) * 256 + (c % 4) * 64 + (r % 16) * 4 + (c % 8 // 4) * 2 + r % 32 // 16
        want[:, at] = plain[:, r, c]
    assert same_bytes(got, want)


def test_nvfuser_s_offsets():
    q = quantize(torch.ones(512, 16), "nvfp4", offsets=ends_of([100, 150, 262]), layout="blocked")
    assert [(part.tolist(), part.dtype) for part in q.nvfuser_offsets()] == [
        ([0, 100, 250], torch.int32),
        ([0, 128, 384], torch.int32),
    ]
    with pytest.raises(ValueError, match="offsets= and layout='blocked'"):
        quantize(torch.ones(4, 16), "nvfp4").nvfuser_offsets()


@pytest.mark.parametrize(("outer", "transpose"), [("tensor", False), ("row", False), ("group", False), ("group", True)])
def test_a_caller_s_outer_scale(outer, transpose, device):
    x, options = torch.randn(3, 32, 48, device=device), {"outer": outer, "transpose": transpose}
    want = quantize(x, "nvfp4", **options)
    got = quantize(x, "nvfp4", outer_scale=want.outer_scale, **options)
    assert all_same([got.codes, got.scales, got.outer_scale], [want.codes, want.scales, want.outer_scale])
    small = quantize(x, "nvfp4", outer_scale=torch.full_like(want.outer_scale, 2**-12), **options).dequantize()
    assert small.abs().max() == 2688 * 2**-12
    x[0, 0, 0] = torch.inf
    assert quantize(x, "nvfp4", outer_scale=want.outer_scale, **options).dequantize().isnan().sum() == 16


@pytest.mark.parametrize("layout", ["blocked", "aiter"])
@pytest.mark.parametrize("transpose", [False, True])
def test_one_row_in_buffers_full_of_nan_scales(transpose, layout, device, monkeypatch):
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(0x7F))
    x = torch.full((512, 48), torch.nan, device=device)
    x[0] = 1
    q = quantize(x, "nvfp4", offsets=ends_of([0, 1], device), layout=layout, transpose=transpose)
    assert q.scales[q.scales != 0].tolist() == [0x7E] * (48 if transpose else 3)
    assert q.dequantize().sum() == 48


def test_real_activations():
    x = golden.tensors_of("activations")["layer20.x"][:32]
    got, want = kernel_and_reference(lambda x: quantize(x, "nvfp4", outer="row"), x)
    assert same_bytes(got.codes, want.codes)
    assert error(got.dequantize(), x) < 0.1


@pytest.mark.parametrize("outer", ["tensor", "row", "group", None])
def test_a_block_row_expert_or_tensor_of_zeros_stays_zeros(outer, device):
    x = torch.randn(2, 3, 64, device=device)
    x[0, 0, :32], x[0, 1], x[1] = 0, 0, 0
    for values in (x, x * 0):
        back = quantize(values, "nvfp4" if outer else "mxfp4", outer=outer).dequantize()
        assert not back[values == 0].any()
        assert error(back, values) < 0.15


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_what_shares_its_outer_scale(value, device):
    x = torch.randn(4, 32, device=device)
    x[1, 20] = value

    def spoiled(**options):
        return quantize(x, "nvfp4", **options).dequantize().isnan().sum(1).tolist()

    assert spoiled(outer="row") == [0, 32, 0, 0]
    assert spoiled(outer="group", offsets=ends_of([2, 2], device)) == [32, 32, 0, 0]
    assert spoiled() == [32] * 4


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("transpose", [False, True])
def test_stochastic_rounding_is_unbiased_and_uncorrelated(format, transpose):
    x = torch.full((1024, 1024), 0.3)
    x[:, ::16] = 6
    q = quantize((x.T if transpose else x).to(BEST_DEVICE), format, rounding="stochastic", transpose=transpose)
    noise = (q.dequantize().cpu() - x).view(1024, 64, 16)[..., 1:]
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
    got, want = kernel_and_reference(make_groups, torch.tensor(offsets, dtype=torch.int32), 300)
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
        ((4, 48), {"format": "mxfp4"}, "48 must be a multiple of 32"),
        ((4, 32), {"format": "e4m3"}, "'nvfp4', 'mxfp4'"),
        ((4, 32), {"format": "mxfp4", "outer": "row"}, "no outer scale.*outer='row'"),
        ((4, 32), {"format": "mxfp4", "outer_scale": torch.ones(())}, "no outer scale"),
        ((16, 32), {"format": "mxfp4", "block_rows": 16}, "1×32"),
        ((4, 32), {"format": "mxfp4", "scale_rounding": "up"}, "'rceil'"),
        ((4, 32), {"hadamard": True}, "needs transpose=True"),
        ((4, 32), {"transpose": True}, r"x.shape\[-2\]=4 must be a multiple of 16"),
        ((16, 32), {"transpose": True, "outer": "row"}, "use 'tensor' or 'group'"),
        ((4, 32), {"outer_scale": torch.ones(4)}, r"outer='tensor'.*\(4,\).*\(\)"),
        ((4, 32), {"outer_scale": 1.0}, "is a float"),
        ((4, 32), {"outer_scale": torch.zeros(())}, "positive and finite"),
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
    options = {"outer": "group", "transpose": True, "hadamard": True}
    q = quantize(x, "nvfp4", offsets=ends_of([299_968, 32], "cuda"), **options)
    want = quantize(x[None, -32:].cpu(), "nvfp4", **options)
    assert same_bytes(q.codes[:, 299_968 // 2 :][:, :16], want.codes[0])


@needs_gpu
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_gpu_clamps_offsets_that_fall_or_overrun_without_a_sync(format, transpose):
    x = torch.randn(300, 96, device="cuda")
    bad, clamped = (
        torch.tensor(ends, device="cuda").int() for ends in ([-4, 50, 20, 2**31 - 1, 7], [0, 50, 50, 300, 300])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        got, want = (
            quantize(x, format, offsets=ends, layout="blocked", transpose=transpose) for ends in (bad, clamped)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_same([got.codes, got.scales], [want.codes, want.scales])


def test_its_own_outer_scales_can_be_given_back_with_a_tail(device):
    x, options = torch.randn(9, 32, device=device), {"outer": "row", "offsets": ends_of([2, 3], device)}
    q = quantize(x, "nvfp4", **options)
    assert error(quantize(x, "nvfp4", outer_scale=q.outer_scale, **options).dequantize(), q.dequantize()) < 1e-6
