import pytest
import torch

from moedist.experts.bias import bias_backward
from moedist.gemm.grouped import m_grouped_gemm
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Operand, gain
from tests.sides import ends_of, error, move

SIZES = [2200, 0, 1, 40]
LIVE, ROWS = sum(SIZES), sum(SIZES) + 7
GROUP = torch.repeat_interleave(torch.tensor(SIZES))
each_dtype = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])


def rows(width, dtype):
    """An operand with a NaN tail, and its real rows in float64."""
    values, scale = torch.randn(ROWS, width), torch.rand(ROWS)
    values[LIVE:] = scale[LIVE:] = torch.nan
    return Operand(values.to(dtype), scale), (values.to(dtype).double() * scale[:, None] * gain(dtype))[:LIVE]


@each_dtype
def test_the_gemm_adds_the_bias_before_the_row_factor(dtype, device):
    (a, exact), b = rows(32, dtype), Operand(torch.randn(4, 144, 32).to(dtype), torch.rand(4))
    factor, bias = torch.rand(ROWS), (torch.randn(4, 144) * gain(dtype) ** 2).bfloat16()
    a_there, b_there, ends, *rest = move((a, b, ends_of(SIZES), factor, bias), device)
    got = m_grouped_gemm(a_there, b_there, make_groups(ends, ROWS), torch.bfloat16, *rest)
    matrices = b.values.double() * b.scale[:, None, None] * gain(dtype)
    want = ((matrices[GROUP] @ exact[:, :, None])[..., 0] + bias[GROUP]) * factor[:LIVE, None]
    assert error(got[:LIVE], want) < 2**-8


@each_dtype
def test_the_bias_s_gradient_and_its_part_of_the_weights(dtype, device):
    (d_out, exact), factor, bias, dots = rows(150, dtype), torch.rand(ROWS), torch.randn(4, 150), torch.randn(ROWS)
    want_dots = dots[:LIVE] + (exact * bias[GROUP]).sum(1)
    want = torch.zeros(4, 150).double().index_add(0, GROUP, exact * factor[:LIVE, None]) / 4
    d_out, ends, factor, bias, dots = move((d_out, ends_of(SIZES), factor, bias, dots), device)
    got = bias_backward(d_out, make_groups(ends, ROWS), factor, 0.25, bias, dots)
    assert error(got, want) < 1e-5 and not got[1].any()
    assert error(dots[:LIVE], want_dots) < 1e-5
