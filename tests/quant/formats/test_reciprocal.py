"""Four-over-six's reciprocal rests on the GPU's own estimate, so it is tried on every fraction."""

import pytest
import torch

from tests.sides import GPU, kernels

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from moedist.quant.formats.four_over_six_device import reciprocal  # noqa: E402


@triton.jit
def reciprocals(x, out, sure, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    values, certain = reciprocal(tl.load(x + at))
    tl.store(out + at, values)
    tl.store(sure + at, certain)


def test_it_rounds_as_a_division_wherever_it_says_so():
    x = (torch.arange(2**24, dtype=torch.int32) + 0x3F800000).view(torch.float32)  # a root tells two binades apart
    size = 1024 if GPU else 2**20
    with kernels() as device:
        out, sure = torch.empty_like(x, device=device), torch.empty_like(x, dtype=torch.bool, device=device)
        reciprocals[(len(x) // size,)](x.to(device), out, sure, size, enable_fp_fusion=False)
    assert (~sure).sum() == 2 and (out.cpu() == 1 / x)[sure.cpu()].all()
