"""However the persistent GEMMs' tiles are shared among programs, the results have the same bits."""

import contextlib

import pytest
import torch

from moedist.gemm import shares
from moedist.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Operand
from moedist.runtime import gpu
from moedist.runtime.replay.cache import recorded
from tests.cuda_on_cpu import H100
from tests.sides import GPU, all_same, ends_of, error, forget_recordings, kernels

SIZES = [size * (40 if GPU else 1) for size in (300, 0, 40, 133, 1, 260)]
WIDTH = 2048 if GPU else 272


@contextlib.contextmanager
def carved_out(count):
    torch._C._set_sm_carveout_experimental(count)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


def products(x, w, ends):
    groups = make_groups(ends, x.shape[0])
    y = m_grouped_gemm(Operand(x), Operand(w), groups, x.dtype)
    return y, k_grouped_gemm(Operand(y), Operand(x), groups, x.dtype)


def operands(device):
    x, w = torch.randn(sum(SIZES), WIDTH), torch.randn(len(SIZES), WIDTH, WIDTH) / 64
    return x.to(device, torch.half), w.to(device, torch.half), ends_of(SIZES, device)


@pytest.mark.parametrize("pieces", [2, 6, 50])
def test_shares_in_pieces_give_the_same_bits(pieces, monkeypatch):
    with kernels() as device:
        inputs = operands(device)
        monkeypatch.setattr(shares, "MAX_PIECES", 1)
        want = products(*inputs)
        monkeypatch.setattr(shares, "MAX_PIECES", pieces)
        monkeypatch.setattr(shares, "PIECE_WORK", 1)
        assert all_same(products(*inputs), want)
    for got, exact in zip(want, products(*(each.cpu() for each in inputs)), strict=True):
        assert error(got, exact) < 3e-4


def test_only_long_gemms_have_pieces():
    programs = [shares.share_out(H100, count * shares.PIECE_WORK)[0] for count in (0, 1, 2, 1000)]
    assert programs == [132, 132, 132 + 33, 132 + 33 * (shares.MAX_PIECES - 1)]


def test_a_replay_follows_the_size_and_the_carve_out(monkeypatch):
    monkeypatch.setattr(shares, "PIECE_WORK", sum(SIZES) * WIDTH**2 // 2)
    forget_recordings()
    replayed = recorded(products)
    with kernels(replay=True) as device:
        x, w, ends = operands(device)
        want, half = products(x, w, ends), (x[: len(x) // 2], w, ends.clamp_max(len(x) // 2))
        assert all_same(replayed(x, w, ends), want)
        assert all_same(replayed(*half), products(*half))
        with carved_out(1):
            assert all_same(replayed(x, w, ends), want)
        with carved_out(gpu.describe(device).multiprocessors):
            if gpu.describe(device).has_tma:
                with pytest.raises(ValueError, match="carve-out is"):
                    replayed(x, w, ends)


def test_the_carve_out_leaves_its_multiprocessors_free():
    with carved_out(16):
        assert shares.share_out(H100, 2**50) == (116, 116)
