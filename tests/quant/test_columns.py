"""Quantization of the transpose: groups along columns, and the Hadamard transform."""

import pytest
import torch

from moedist.quant import quantize
from moedist.quant.columns import Columns, columns_amax, decode_columns, quantize_columns
from moedist.quant.formats import FORMATS
from moedist.quant.groups import make_groups
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs
from tests.reference import HADAMARD
from tests.sides import ends_of, error, kernel_and_reference, same_bytes

SEED = torch.tensor([11, 12], dtype=torch.int32)
SIZES, ROWS = [8, 0, 140, 33, 0], 330
each_layout = pytest.mark.parametrize("layout", ["plain", "blocked", "aiter"])
each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def ragged(width):
    x, factors = torch.randn(ROWS, width).bfloat16(), torch.randn(ROWS).exp()
    x[sum(SIZES) :] = factors[sum(SIZES) :] = torch.nan
    return x, make_groups(ends_of(SIZES), ROWS), factors


@each_layout
@each_format
@pytest.mark.parametrize("grouped", [True, False])
def test_kernel_writes_every_byte_that_the_reference_does(grouped, format, layout):
    values = Columns(*ragged(21), hadamard=True) if grouped else Columns(torch.randn(2, 160, 21))
    amax, want = kernel_and_reference(columns_amax, values)
    assert same_bytes(amax, want)
    outer = Outer.of(amax, FORMATS[format]) if format == "nvfp4" else Outer()
    got, want = kernel_and_reference(quantize_columns, values, Outputs(layout, None, FORMATS[format]), outer, SEED)
    assert same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)
    if grouped:
        tiles = kernel_and_reference(decode_columns, want, torch.bfloat16)
        assert torch.equal(*(side.values[:4] for side in tiles))


@each_layout
@each_format
def test_groups_that_start_within_a_sector_and_fill_their_last_tile(format, layout):
    sizes = [20, 128, 250, 100, 3]
    values = Columns(torch.randn(sum(sizes), 8), make_groups(ends_of(sizes), sum(sizes)))
    outer = Outer.of(columns_amax(values), FORMATS[format]) if format == "nvfp4" else Outer()
    got, want = kernel_and_reference(quantize_columns, values, Outputs(layout, None, FORMATS[format]), outer)
    assert want.offsets.tolist() == [32, 160, 416, 544, 576]
    assert same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)


@each_layout
@each_format
def test_each_group_is_its_own_rotated_transpose(format, layout):
    x, groups, _ = ragged(40)
    outer = {"outer": "group"} if format == "nvfp4" else {}
    q = quantize(x, format, offsets=groups.ends, layout=layout, transpose=True, hadamard=True, **outer)
    assert q.offsets.tolist() == [32, 32, 192, 256, 256]
    *parts, tail = q.dequantize().tensor_split(q.offsets.tolist(), 1)
    assert not tail.any()
    for got, rows in zip(parts, groups.slices(), strict=True):
        if got.numel():
            padded = torch.nn.functional.pad(x[rows].T.double(), (0, got.shape[1] - len(x[rows])))
            rotated = (padded.unflatten(1, (-1, 16)) @ HADAMARD.double()).flatten(1).bfloat16()
            assert error(got, quantize(rotated, format).dequantize()) < 1e-6


@each_layout
@pytest.mark.parametrize(
    "options", [{"format": "nvfp4", "outer": "group", "block_rows": 16}, {"format": "mxfp4"}], ids=str
)
def test_a_stack_gives_the_bytes_of_its_transpose(options, layout, device):
    x = torch.randn(2, 96, 48, device=device, dtype=torch.float16)
    got, want = quantize(x, **options, layout=layout, transpose=True), quantize(x.mT, **options, layout=layout)
    assert same_bytes(got.codes, want.codes) and same_bytes(got.scales, want.scales)


@each_layout
@pytest.mark.parametrize(("shape", "sizes"), [((0, 16), [0, 0]), ((40, 16), [0]), ((0, 16), None), ((0, 32, 16), None)])
def test_nothing_to_quantize(shape, sizes, layout, device):
    offsets = sizes and ends_of(sizes, device)
    q = quantize(
        torch.ones(shape, device=device), "nvfp4", offsets=offsets, layout=layout, transpose=True, hadamard=True
    )
    assert not q.codes.any() and not q.scales.any() and not q.dequantize().any()
