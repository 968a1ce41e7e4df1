import pytest
import torch

from moedist.gemm.operands.place import empty_rows, joined_ends, place_pairs, place_rows
from moedist.quant import quantize
from moedist.quant.groups import make_groups
from tests.sides import ends_of, same_bytes

SIZES = [[130, 0, 5], [0, 0, 0], [1, 0, 140]]
TAIL = 3


def values_of(rows):
    return rows if isinstance(rows, torch.Tensor) else rows.dequantize()


@pytest.mark.parametrize(("format", "layout"), [(None, None), ("nvfp4", "blocked"), ("mxfp4", "aiter")])
def test_each_group_gets_its_rows_of_all_batches_in_their_order(format, layout, device):
    ends = torch.stack([ends_of(sizes, device) for sizes in SIZES])
    total, shifts = joined_ends(ends)
    count = int(total[-1])
    joined, out = make_groups(total, count), None
    pairs, want = (total.new_empty(count), torch.empty(count, device=device)), [[] for _ in total]
    for number, own in enumerate(ends):
        groups = make_groups(own, int(own[-1]) + TAIL)
        rows = torch.randn(groups.rows, 608, device=device)
        if format is not None:
            rows = quantize(rows, format, offsets=own, layout=layout, **{"outer": "row"} if format == "nvfp4" else {})
        source, weights = torch.arange(groups.rows, device=device).int(), torch.rand(groups.rows, device=device)
        out = empty_rows(rows, count, joined) if out is None else out
        place_pairs(rows, out, groups, shifts[number], (source, weights), pairs, 1000 * number)
        for parts, run in zip(want, groups.slices(), strict=True):
            parts.append((values_of(rows)[run], source[run] + 1000 * number, weights[run]))
    fields = zip(*(part for parts in want for part in parts), strict=True)
    assert all(same_bytes(got, torch.cat(field)) for got, field in zip((values_of(out), *pairs), fields, strict=True))


def test_strided_rows_follow_one_another(device):
    parts = [torch.randn(count, 90, device=device)[:, :37] for count in (130, 0, 1)]
    out = empty_rows(parts[0], 131, None)
    for part, first in zip(parts, (0, 130, 130), strict=True):
        place_rows(part, out, first)
    assert same_bytes(out, torch.cat(parts))
