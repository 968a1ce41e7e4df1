"""The GEMMs of a low-rank term, against float64 on ragged groups."""

import contextlib

import pytest
import torch

from moedist.gemm.grouped import m_grouped_gemm
from moedist.gemm.low_rank import expand_into, low_rank_wgrad, shrink
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Operand, gain
from tests.sides import ends_of, error, same_bytes, without_tma

SIZES, TAIL = [70, 0, 3, 130], 9
LIVE = sum(SIZES)
GROUP = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
# The wide rows' dtype, their width, the rank, whether the adapter is a transposed view, and the error that is allowed.
CASES = pytest.mark.parametrize(
    ("dtype", "width", "rank", "transposed", "limit"),
    [
        (torch.float32, 75, 1, False, 1e-6),
        (torch.float16, 136, 40, True, 6e-4),
        (torch.bfloat16, 600, 5, True, 5e-3),
        (torch.float8_e4m3fn, 160, 16, False, 5e-3),
    ],
)


def rows_of(width, dtype, device):
    """Random rows, with NaN in the tail."""
    rows = torch.randn(LIVE + TAIL, width)
    rows[LIVE:] = torch.nan
    return rows.to(dtype).to(device)


def operand_of(width, dtype, device):
    """An operand and its values. An e4m3 one has scales as small as a gradient's."""
    values = rows_of(width, dtype, device)
    scale = rows_of(1, torch.float32, device)[:, 0] * 1e-9 if dtype.itemsize == 1 else None
    exact = values.cpu().double() * gain(dtype) * (1 if scale is None else scale.cpu().double()[:, None])
    return Operand(values, scale), exact[:LIVE]


def stack_of(rows, columns, transposed, device):
    stack = torch.randn(len(SIZES), rows, columns, device=device)
    return stack.mT.contiguous().mT if transposed else stack


def groups_on(device):
    return make_groups(ends_of(SIZES, device), LIVE + TAIL)


@CASES
def test_shrink(device, dtype, width, rank, transposed, limit):
    (x, exact), a = operand_of(width, dtype, device), stack_of(rank, width, transposed, device)
    want = 0.5 * torch.einsum("pk,prk->pr", exact, a.cpu().double()[GROUP])
    assert error(shrink(x, a, groups_on(device), 0.5)[:LIVE], want) < limit


@CASES
def test_expand_adds_to_the_groups_and_leaves_the_tail(device, dtype, width, rank, transposed, limit):
    dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
    before = torch.randn(LIVE + TAIL, width, dtype=dtype, device=device)
    shrunk, b = rows_of(rank, torch.float32, device), stack_of(width, rank, transposed, device)
    factor = rows_of(1, torch.float32, device)[:, 0] if transposed else None
    expand_into(out := before.clone(), shrunk, b, groups_on(device), factor)
    term = torch.einsum("pr,pnr->pn", shrunk[:LIVE].cpu().double(), b.cpu().double()[GROUP])
    term = term if factor is None else term * factor[:LIVE, None].cpu()
    assert error(out[:LIVE], before[:LIVE].cpu() + term) < limit
    assert same_bytes(out[LIVE:], before[LIVE:])


@CASES
@pytest.mark.parametrize("tma", [False, True])
def test_a_grouped_gemm_adds_the_term_with_its_bias(device, tma, dtype, width, rank, transposed, limit):
    (x, exact), result = operand_of(48, dtype, device), torch.bfloat16 if dtype.itemsize == 1 else dtype
    weight, bias = stack_of(width, 48, False, device).to(dtype), torch.randn(len(SIZES), width, device=device)
    shrunk, b = rows_of(rank, torch.float32, device), stack_of(width, rank, transposed, device)
    factor, scale = rows_of(1, torch.float32, device)[:, 0], None if x.scale is None else bias.new_full((4,), 1e7)
    with contextlib.nullcontext() if tma else without_tma():
        got = m_grouped_gemm(x, Operand(weight, scale), groups_on(device), result, factor, bias, (shrunk, b))
    values = weight.cpu().double() * gain(dtype) * (1 if scale is None else 1e7)
    want = torch.einsum("pk,pnk->pn", exact, values[GROUP]) + bias.cpu()[GROUP]
    want += torch.einsum("pr,pnr->pn", shrunk[:LIVE].cpu().double(), b.cpu().double()[GROUP])
    assert error(got[:LIVE], want * factor[:LIVE, None].cpu()) < limit


@CASES
def test_wgrad(device, dtype, width, rank, transposed, limit):
    (x, exact), shrunk = operand_of(width, dtype, device), rows_of(rank, torch.float32, device)
    factor = None if transposed else rows_of(1, torch.float32, device)[:, 0]
    thin = (shrunk if factor is None else shrunk * factor[:, None])[:LIVE].cpu().double()
    want = torch.zeros(len(SIZES), width, rank, dtype=torch.float64)
    want.index_add_(0, GROUP, 0.25 * exact[:, :, None] * thin[:, None, :])
    got = low_rank_wgrad(x, shrunk, groups_on(device), factor, 0.25, transposed)
    assert got.is_contiguous() and error(got, want.mT if transposed else want) < limit
    assert not got[1].any()


@pytest.mark.parametrize("biased", [False, True])
def test_a_term_of_zero_changes_no_bit(device, biased):
    """A reference pass without the adapters must equal one with new adapters. fp16 shows a last bit more often."""
    scale, factor = (rows_of(1, torch.float32, device)[:, 0] for _ in range(2))
    x, weight = Operand(rows_of(16, torch.float16, device), scale), Operand(stack_of(600, 16, False, device).half())
    arguments = (
        x,
        weight,
        groups_on(device),
        torch.float16,
        factor,
        torch.randn(4, 600, device=device) if biased else None,
    )
    term = rows_of(4, torch.float32, device), torch.zeros(len(SIZES), 600, 4, device=device)
    assert torch.equal(m_grouped_gemm(*arguments, term)[:LIVE], m_grouped_gemm(*arguments)[:LIVE])
