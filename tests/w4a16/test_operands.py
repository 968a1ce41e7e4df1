"""Frozen weights give the operands that their masters would."""

import pytest
import torch

from moedist.gemm.operands.gather import gather_transposed
from moedist.quant import quantize
from moedist.quant.outputs import Outputs, gain
from moedist.quant.stack import quantize_stack
from moedist.w4a16.operands import as_operand, as_transposed_operand
from moedist.w4a16.weight import FrozenWeight
from tests.sides import error, same_bytes

SHAPES = pytest.mark.parametrize("shape", [(2, 32, 512), (3, 160, 288)])


@SHAPES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_decoded_operands_have_the_masters_bytes(device, shape, dtype):
    weight = torch.randn(shape, device=device)
    tiled, want = FrozenWeight.of(weight).tiled, quantize_stack(weight, Outputs("plain", dtype))
    forward, back = as_operand(tiled, Outputs(None, dtype)).operand, as_transposed_operand(tiled, dtype)
    assert same_bytes(forward.values, want.operand.values)
    assert same_bytes(back.values, gather_transposed(want.packed, None, None, dtype)[:, :, : shape[1]])
    assert same_bytes(forward.scale, want.operand.scale) and same_bytes(back.scale, want.operand.scale)


@SHAPES
@pytest.mark.parametrize("layout", ["aiter", "blocked"])
def test_codes_are_kept_for_fp4_tensor_cores(device, shape, layout):
    weight = torch.randn(shape, device=device)
    got, want = (
        as_operand(FrozenWeight.of(weight).tiled, Outputs(layout)).packed,
        quantize(weight, "nvfp4", outer="group", layout=layout),
    )
    assert all(same_bytes(getattr(got, field), getattr(want, field)) for field in ("codes", "scales", "outer_scale"))


def test_halves_keep_their_own_outer_scales(device):
    frozen = FrozenWeight.of(torch.randn(3, 64, 96, device=device))
    ratios = torch.tensor([[1, 0.25], [0.5, 2], [0, 0]], device=device)  # exact in any dtype
    tiled = frozen.tiled._replace(outer_scale=frozen.outer_scale[:, None] * ratios)
    want = frozen.dequantize() * ratios.repeat_interleave(32, 1)[:, :, None]
    forward = as_operand(tiled, Outputs(None, torch.bfloat16)).operand
    back = as_transposed_operand(tiled, torch.bfloat16)
    assert error(forward.values * forward.scale[:, :, None], want) < 1e-6
    assert error(back.values.mT * back.scale[:, None, None], want) < 1e-6
    back = as_transposed_operand(tiled, torch.float8_e4m3fn)
    assert error(back.values.float().mT * gain(back.values.dtype) * back.scale[:, None, None], want) < 0.04
