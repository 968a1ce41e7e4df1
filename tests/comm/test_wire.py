import pytest
import torch

from moedist.comm.wire import pack_rows, unpack_rows
from tests.sides import same_bytes


@pytest.mark.parametrize("count", [0, 1, 7])
def test_fields_survive_packing(count):
    bitmap = torch.randint(256, (count, 3), dtype=torch.uint8)
    fields = [torch.randn(count, 5).bfloat16(), bitmap, torch.randn(count), torch.randn(count, 2)]
    rows = pack_rows(fields)
    assert (rows.shape, rows.dtype) == ((count, 32), torch.uint8)
    assert all(same_bytes(got, want) for got, want in zip(unpack_rows(rows, fields), fields, strict=True))


def test_a_lone_value_and_a_lone_row_keep_their_strides():
    lone = [torch.ones(()).expand(1, 1)]
    (got,) = unpack_rows(pack_rows(lone), lone)
    assert (got.tolist(), got.stride()) == ([[1]], (4, 1))
