import math

import pytest
import torch

from moedist.gemm.operands.fold import fold_factors
from moedist.gemm.operands.gather import gather, gather_transposed
from moedist.quant import quantize
from moedist.quant.formats import FORMATS
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Outputs
from moedist.quant.rows import quantize_rows
from tests.sides import ends_of, error, kernel_and_reference, same_bytes

FP8 = torch.float8_e4m3fn
ENDS, LIVE, ROWS = ends_of([1, 0, 130, 33]), 164, 180


def tokens_and_source(width):
    return torch.randn(50, width).bfloat16(), torch.randint(50, (ROWS,), dtype=torch.int32)


@pytest.mark.parametrize("operand", [torch.bfloat16, FP8])
@pytest.mark.parametrize("width", [32, 288])
def test_gather_writes_what_grouped_quantization_would(width, operand):
    x, source = tokens_and_source(width)
    q = quantize(x, "nvfp4", outer="row")
    got, reference = kernel_and_reference(gather, q, source, make_groups(ENDS, ROWS), Outputs("blocked", operand))
    want = quantize(x[source], "nvfp4", outer="row", offsets=ENDS, layout="blocked")
    for side in (got, reference):
        assert same_bytes(side.codes[:LIVE], want.codes[:LIVE])
        assert same_bytes(side.scales, want.scales)
        assert same_bytes(side.outer_scale[:LIVE], want.outer_scale[:LIVE])
    assert same_bytes(got.values[:LIVE], reference.values[:LIVE])
    exact = want.dequantize(torch.float64)[:LIVE] / want.outer_scale[:LIVE, None]
    assert same_bytes(got.values[:LIVE], (exact.float() / 8).to(FP8) if operand == FP8 else exact.bfloat16())


@pytest.mark.parametrize("operand", [torch.bfloat16, FP8])
def test_transposed_tiles_with_folded_row_factors(operand):
    x, source = tokens_and_source(160)
    q, groups = quantize(x, "nvfp4", outer="row"), make_groups(ENDS, ROWS)
    scales, weights = torch.rand(ROWS) * 1e-20, torch.randn(ROWS)
    weights[0] = 0
    factors = q.outer_scale[source] * scales * weights
    got, (relative, peaks) = kernel_and_reference(fold_factors, q.outer_scale, source, scales, weights, groups)
    above = [2 ** math.ceil(math.log2(run.abs().max())) for run in (factors[1:131], factors[131:164])]
    assert got[1].tolist() == peaks.tolist() == [0, 0, *above]
    assert same_bytes(got[0][:LIVE], relative[:LIVE])
    got, want = kernel_and_reference(gather_transposed, q, source, groups, operand, relative)
    assert torch.equal(got[:4].float(), want[:4].float())
    last = got[3].float().T * peaks[3] * (8 if operand == FP8 else 1)
    assert error(last[:33], (q.dequantize() / q.outer_scale[:, None])[source[131:164]] * factors[131:164, None]) < 0.04
    assert not last[33:].any()


@pytest.mark.parametrize("format", ["mxfp4", "e4m3"])
def test_other_formats_decode_along_both_axes_with_their_outer_scale_taken_out(format):
    x, source = tokens_and_source(96)
    x *= torch.logspace(-20, 20, 50)[:, None]
    q, groups = quantize_rows(x, Outputs("plain", None, FORMATS[format])).packed, make_groups(ENDS, ROWS)
    want = q.dequantize()[source[:LIVE]] / q.outer_scale[source[:LIVE], None] / 8
    for rows in kernel_and_reference(gather, q, source, groups, Outputs(None, FP8, FORMATS[format])):
        assert error(rows.values[:LIVE], want) < 1e-6
    for tiles in kernel_and_reference(gather_transposed, q, source, groups, FP8):
        assert error(tiles[1].T, want[1:129]) < 1e-6


@pytest.mark.parametrize("layout", ["plain", "blocked", "aiter"])
@pytest.mark.parametrize(("rows", "width"), [(160, 96), (96, 160)])
def test_transposed_stack(rows, width, layout):
    q = quantize(torch.randn(2, rows, width), "nvfp4", outer="group", layout=layout)
    got, want = kernel_and_reference(gather_transposed, q, None, None, torch.bfloat16)
    assert same_bytes(got, want)
    assert error(got[:, :, :rows].mT * q.outer_scale[:, None, None], q.dequantize()) < 1e-7


@pytest.mark.parametrize("tokens", [50, ROWS])
def test_transposed_strips_are_all_written_whether_or_not_rows_repeat(tokens):
    q, source = quantize(torch.randn(tokens, 544), "nvfp4", outer="row"), torch.randperm(ROWS).int() % tokens
    got, want = kernel_and_reference(gather_transposed, q, source, make_groups(ENDS, ROWS), FP8)
    assert torch.equal(got[:4].float(), want[:4].float())
