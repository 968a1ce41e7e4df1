import pytest
import torch

from moedist.comm.wire import pack_rows, unpack_rows
from moedist.gemm.permute import permute, unpermute
from moedist.quant.formats import E4M3
from moedist.quant.outputs import Outputs
from moedist.quant.rows import quantize_rows
from tests.sides import error, same_bytes


@pytest.mark.parametrize("width", [1, 37, 1056])
def test_gather_and_sum_of_strided_rows(width, device):
    rows = torch.randn(20, width + 16, device=device).bfloat16()[:, :width]
    position = torch.randint(-1, 19, (30, 3), dtype=torch.int32, device=device)
    rows[-1] = torch.nan  # where −1 would land
    source = position.flatten()
    assert same_bytes(permute(rows, source), torch.where(source[:, None] >= 0, rows[source], 0))
    want = torch.where(position[..., None] >= 0, rows[position].double(), 0).sum(1)
    assert error(unpermute(rows, position, torch.float32), want) < 1e-7


@pytest.mark.parametrize("width", [16, 1056])
def test_sum_of_eight_bit_rows_from_the_wire(width, device):
    values = torch.randn(20, width, device=device) * torch.logspace(-20, 20, 20, device=device)[:, None]
    values[-1, 3] = torch.nan
    rows = quantize_rows(values, Outputs("plain", None, E4M3)).packed
    fields = [rows.codes, rows.outer_scale]
    codes, scales = unpack_rows(pack_rows(fields), fields)
    position = torch.randint(-1, 19, (30, 3), dtype=torch.int32, device=device)
    position[0, 1] = 19
    want = torch.where(position[..., None] >= 0, rows.dequantize(torch.float64)[position], 0).sum(1)
    got = unpermute(codes, position, torch.float32, scales)
    assert got[0].isnan().all()
    assert all(error(*row) < 1e-6 for row in zip(got[1:], want[1:], strict=True))
