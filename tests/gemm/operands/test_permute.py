import pytest
import torch

from moedist.gemm.operands.permute import permute
from tests.sides import same_bytes


@pytest.mark.parametrize("width", [1, 37, 1056])
def test_gather_of_strided_rows(width, device):
    rows = torch.randn(20, width + 16, device=device).bfloat16()[:, :width]
    source = torch.randint(-1, 19, (90,), dtype=torch.int32, device=device)
    rows[-1] = torch.nan  # where −1 would land
    assert same_bytes(permute(rows, source), torch.where(source[:, None] >= 0, rows[source], 0))
