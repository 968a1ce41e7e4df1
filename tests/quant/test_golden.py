"""Bytes against TransformerEngine's reference quantizer, torchao's layouts and ml_dtypes' casts."""

import torch

from moedist.quant import nvfp4, quantize
from moedist.quant.groups import make_groups
from moedist.quant.layout import from_blocked, to_blocked
from tests import golden

OPTIONS = {"nvfp4_1x16": {}, "nvfp4_16x16": {"block_rows": 16}, "nvfp4_row_scaled": {"outer": "row"}}


def cases(*kinds):
    return golden.cases("quant", lambda case: case["kind"] in kinds)


def check(q, case, codes, scales, amax):
    got, want = (torch.stack([c & 15, c >> 4]) for c in (q.codes, codes))
    if case["args"].get("neg_zero_codes"):
        got, want = (c.masked_fill(c == 8, 0) for c in (got, want))
    assert torch.equal(got, want)
    assert torch.equal(q.plain_scales(), scales)
    encode = (2688 / amax.double()).clamp_max(nvfp4.FLT_MAX).float()
    assert torch.equal(q.outer_scale.flatten(), (1 / encode.double()).float())


@cases(*OPTIONS)
def test_codes_and_scales(case, device):
    want = golden.load(case, device)
    check(quantize(want["x"], "nvfp4", **OPTIONS[case["kind"]]), case, want["q"], want["scales"], want["amax"])
    if "q_t" in want:
        check(quantize(want["x"].T, "nvfp4", block_rows=16), case, want["q_t"], want["scales_t"], want["amax"])


@cases("nvfp4_hadamard")
def test_codes_and_scales_of_rotated_values(case, device):
    want = golden.load(case, device)
    check(quantize(want["rotated_t"], "nvfp4"), case, want["q_t"], want["scales_t"], want["amax_t"])


@cases("nvfp4_grouped_m")
def test_groups_with_blocked_scales(case, device):
    want, used = golden.load(case, device), case["args"]["used_bytes"]
    q = quantize(want["x"], "nvfp4", outer="group", offsets=want["offs"], layout="blocked")
    check(q, case, want["q"], want["scales"], want["amax"])
    assert torch.equal(q.scales[:used], want["blocked"].flatten()[:used])
    assert not q.scales[used:].any()
    assert (q.groups.tile_ends * 128).tolist() == want["starts"][1:].tolist()


@cases("blocked_128x4", "blocked_128x4_3d", "grouped_blocked_m")
def test_blocked_layout_and_its_inverse(case):
    want = golden.load(case)
    groups = make_groups(want["offs"], len(want["scales"])) if "offs" in want else None
    blocked, used = to_blocked(want["scales"], groups), case["args"].get("used_bytes")
    assert torch.equal(blocked.flatten()[:used], want["blocked"].flatten()[:used])
    assert torch.equal(from_blocked(blocked, want["scales"].shape, groups), want["scales"])


@cases("cast_e2m1")
def test_e2m1_cast(case):
    want = golden.load(case)
    assert torch.equal(nvfp4.encode_e2m1(want["x"]), want["codes"])
    assert torch.equal(nvfp4.decode_e2m1(torch.arange(16)), want["decode_table"])


@cases("cast_e4m3")
def test_e4m3_cast_of_scales(case):
    want = golden.load(case)
    scales = want["x"] >= 0
    assert torch.equal(nvfp4.encode_e4m3(want["x"][scales]), want["codes"][scales])
