"""MXFP4 written as NVFP4."""

import pytest
import torch

from moedist.quant import QTensor
from moedist.w4a16.packing import InexactError, from_mxfp4
from tests.sides import BEST_DEVICE, same_bytes

ANY, EVEN, TWO_UP, SMALL, ZERO = 0x7B, 0x5A, 0x7C, 0x19, 0x80  # ±(1.5, 6), (1, 3), (2, 6), (0.5, 0.5), and (0, −0)


def blocks(*pairs):
    """One row of blocks, each of one repeated byte of codes and its scale's byte."""
    codes, scales = torch.tensor(pairs, dtype=torch.uint8, device=BEST_DEVICE).T
    return codes.repeat_interleave(16)[None, None], scales[None, None]


def values(codes, scales, outer=None):
    options = {"format": "mxfp4", "outer": None} if outer is None else {"outer": "group"}
    return QTensor(codes=codes, scales=scales, outer_scale=outer, layout="plain", **options).dequantize(torch.double)


@pytest.mark.parametrize("top", [17, 127, 250])
def test_eighteen_powers_of_two_keep_their_codes_and_the_largest_is_256(top):
    codes = torch.randint(1, 256, (2, 18, 32), dtype=torch.uint8, device=BEST_DEVICE)
    scales = (top - torch.arange(72, device=BEST_DEVICE).view(2, 18, 2) % 18).byte()
    fields = from_mxfp4(codes, scales)
    assert same_bytes(fields.codes, codes) and same_bytes(values(*fields), values(codes, scales))
    assert fields.scales.view(torch.float8_e4m3fn).float().amax((1, 2)).tolist() == [256, 256]


@pytest.mark.parametrize(
    "pairs",
    [
        [(ANY, 127), (ZERO, 0), (ZERO, 254)],
        [(ZERO, 127)],
        [(ANY, 0), (ANY, 3)],
        [(ANY, 127), (EVEN, 109)],
        [(ANY, 127), (TWO_UP, 108)],
        [(SMALL, 127), (ANY, 107)],
        [(EVEN, 127), (ANY, 126), (TWO_UP, 107)],
    ],
    ids=["zeros", "all zero", "least", "halved", "quartered", "doubled", "both"],
)
def test_zeros_do_not_count_and_codes_make_up_for_a_wider_range(pairs):
    assert same_bytes(values(*from_mxfp4(*blocks(*pairs))), values(*blocks(*pairs)))


@pytest.mark.parametrize("low", [109, 0])
def test_what_does_not_fit_raises_or_is_rounded_within_a_step_of_the_least_scale(low):
    given = blocks((ANY, 127 if low else 250), (ANY, low))
    with pytest.raises(InexactError, match=r"span 2\^(18|250) "):
        from_mxfp4(*given)
    got, want = values(*from_mxfp4(*given, allow_rounding=True)), values(*given)
    assert same_bytes(got[..., :32], want[..., :32]) and 0 < (got - want).abs().max() <= want.max() / 6 * 2**-17
