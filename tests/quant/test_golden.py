"""Bytes against TransformerEngine's reference quantizer, torchao's layouts and ml_dtypes' casts."""

import torch
import torch.nn.functional as F

from moedist.quant.formats import floats
from moedist.quant.formats.layout import columns_to_plain, lay_out, lay_out_columns, to_plain
from moedist.quant.groups import make_groups
from moedist.quant.quantizer import quantize
from tests import golden
from tests.sides import ends_of, error

OPTIONS = {"nvfp4_1x16": {}, "nvfp4_16x16": {"block_rows": 16}, "nvfp4_row_scaled": {"outer": "row"}}


def cases(*kinds):
    return golden.cases("quant", lambda case: case["kind"] in kinds)


def check(q, case, codes, scales, amax, outer_max=2688):
    got, want = (torch.stack([c & 15, c >> 4]) for c in (q.codes, codes))
    if case["args"].get("neg_zero_codes"):
        got, want = (c.masked_fill(c == 8, 0) for c in (got, want))
    assert torch.equal(got, want)
    assert torch.equal(q.plain_scales(), scales)
    encode = (outer_max / amax.double()).clamp_max(floats.FLT_MAX).float()
    assert torch.equal(q.outer_scale.flatten(), (1 / encode.double()).float())


@cases(*OPTIONS)
def test_codes_and_scales(case, device):
    want = golden.load(case, device)
    check(quantize(want["x"], "nvfp4", **OPTIONS[case["kind"]]), case, want["q"], want["scales"], want["amax"])
    if "q_t" in want:
        q = quantize(want["x"], "nvfp4", block_rows=16, transpose=True)
        check(q, case, want["q_t"], want["scales_t"], want["amax"])


@golden.cases("quant", lambda case: case["kind"] == "nvfp4_4over6" and case["args"]["err"] == "MSE")
def test_four_over_six(case, device):
    want, args = golden.load(case, device), case["args"]
    q = quantize(want["x"], "nvfp4", block_rows=args["tile_rows"], four_over_six=True)
    check(q, case, want["q"], want["scales"], want["amax"], 6 * args["e4m3_max"])


@cases("nvfp4_hadamard")
def test_codes_and_scales_of_rotated_values(case, device):
    want = golden.load(case, device)
    check(quantize(want["rotated_t"], "nvfp4"), case, want["q_t"], want["scales_t"], want["amax_t"])
    q = quantize(want["x"], "nvfp4", transpose=True, hadamard=True)
    if case["args"]["dtype"] == "bf16":
        check(q, case, want["q_t"], want["scales_t"], want["amax_t"])
    else:  # the last bits of a float32 rotation depend on the order of its sums
        assert error(q.dequantize(), quantize(want["rotated_t"], "nvfp4").dequantize()) < 1e-5


@cases("nvfp4_grouped_k")
def test_rotated_groups_along_columns(case, device):
    want, used = golden.load(case, device), case["args"]["used_bytes"]
    options = {
        "outer": "group",
        "offsets": ends_of(case["args"]["group_sizes"], device),
        "layout": "blocked",
        "transpose": True,
        "hadamard": True,
    }
    q, (_, width) = quantize(want["x"], "nvfp4", **options), want["q"].shape
    padded = [
        F.pad(want["q"], (0, q.codes.shape[1] - width)),
        F.pad(want["scales"], (0, (q.codes.shape[1] - width) // 8)),
    ]
    check(q, case, *padded, want["amax"])
    assert torch.equal(q.scales[:used], want["blocked"].flatten()[:used])
    assert not q.scales[used:].any()
    assert torch.equal(q.offsets, want["offs"])
    assert (q.column_groups.scale_ends // 16).tolist() == want["starts"][1:].tolist()


@golden.cases("quant", lambda case: case["kind"] == "mxfp4" and not case["args"]["peer_quirk"])
def test_mxfp4(case, device):
    want = golden.load(case, device)
    for x, transpose in ((want["x"], False), (want["x"].T, True)):
        q = quantize(x, "mxfp4", scale_rounding=case["args"]["mode"], transpose=transpose)
        assert torch.equal(q.scales, want["scales"])
        assert torch.equal(q.codes, want["q"])


@cases("nvfp4_grouped_m")
def test_groups_with_blocked_scales(case, device):
    want, used = golden.load(case, device), case["args"]["used_bytes"]
    q = quantize(want["x"], "nvfp4", outer="group", offsets=want["offs"], layout="blocked")
    check(q, case, want["q"], want["scales"], want["amax"])
    assert torch.equal(q.scales[:used], want["blocked"].flatten()[:used])
    assert not q.scales[used:].any()
    assert [part.tolist() for part in q.nvfuser_offsets()] == [
        [0, *want["offs"][:-1].tolist()],
        want["starts"][:-1].tolist(),
    ]


@cases("blocked_128x4", "blocked_128x4_3d", "grouped_blocked_m")
def test_blocked_layout_and_its_inverse(case):
    want = golden.load(case)
    groups = make_groups(want["offs"], len(want["scales"])) if "offs" in want else None
    blocked, used = lay_out(want["scales"], groups, "blocked"), case["args"].get("used_bytes")
    assert torch.equal(blocked.flatten()[:used], want["blocked"].flatten()[:used])
    assert torch.equal(to_plain(blocked, want["scales"].shape, groups, "blocked"), want["scales"])


@cases("grouped_blocked_k")
def test_blocked_layout_of_column_groups_and_its_inverse(case):
    want, used = golden.load(case), case["args"]["used_bytes"]
    blocked = lay_out_columns(want["scales"], want["offs"], "blocked", used)
    assert torch.equal(blocked, want["blocked"].flatten()[:used])
    assert torch.equal(columns_to_plain(blocked, want["scales"].shape, want["offs"], "blocked"), want["scales"])


@cases("cast_e2m1")
def test_e2m1_cast(case):
    want = golden.load(case)
    assert torch.equal(floats.encode_e2m1(want["x"]), want["codes"])
    assert torch.equal(floats.decode_e2m1(torch.arange(16)), want["decode_table"])


@cases("cast_e4m3")
def test_e4m3_cast(case):
    want = golden.load(case)
    assert torch.equal(floats.encode_e4m3(want["x"]), want["codes"])
