import pytest
import torch

from moedist.config import ACTIVATIONS
from moedist.experts.activation import plain as activation
from moedist.experts.activation.quantizing import activate_backward_quantized, activate_quantized
from moedist.quant import quantize
from moedist.quant.groups import make_groups
from moedist.quant.outputs import Operand, Outputs
from tests.rounded import OBVIOUS
from tests.sides import ends_of, error, kernel_and_reference, same_bytes

LIVE = 6
GROUPS = make_groups(ends_of([1, 0, 5]), 8)
BOTH = Outputs("blocked", torch.float8_e4m3fn)
SEED = torch.tensor([5, 6], dtype=torch.int32)
each_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def inputs(width, name="swiglu"):
    z, dh = (
        (torch.randn(8, ACTIVATIONS[name] * width) * (5 if name == "gpt_oss" else 1)).bfloat16(),
        torch.randn(8, width).bfloat16(),
    )
    z[z.abs() == 7] = 6  # at a clamp's very limit, the gradient depends on torch's version
    z[LIVE:] = dh[LIVE:] = torch.nan
    return z, dh


def by_autograd(z, dh, name="swiglu"):
    z = z[:LIVE].double().requires_grad_()
    h = OBVIOUS[name](*z.chunk(ACTIVATIONS[name], 1))
    return h, torch.autograd.grad(h, z, dh[:LIVE].double())[0], (h * dh[:LIVE]).sum(1)


@pytest.mark.parametrize("width", [7, 288])
@each_activation
def test_plain_activation(width, name):
    (z, dh), weights = inputs(width, name), torch.rand(8)
    h, dz, dw = by_autograd(z, dh, name)
    for got in kernel_and_reference(activation.activate, z.float(), GROUPS, name):
        assert error(got[:LIVE], h) < 1e-6
    for got in kernel_and_reference(
        activation.activate_backward, Operand(z.float()), dh.float(), weights, GROUPS, name
    ):
        for part, want in zip(got, (h * weights[:LIVE, None], dz * weights[:LIVE, None], dw), strict=True):
            assert error(part[:LIVE], want) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("width", [32, 96, 768, 9248])
def test_fused_quantization_is_bit_exact_where_the_sigmoid_is(width):
    z, dh = inputs(width)
    z[:, :width] = z[:, :width].abs() + 32  # the sigmoid is 1, however a device computes exp
    forward = kernel_and_reference(activate_quantized, z, GROUPS, "swiglu", BOTH)
    backward = kernel_and_reference(activate_backward_quantized, Operand(z), dh, GROUPS, "swiglu", BOTH, BOTH, SEED)
    for got, want in (forward, (backward[0][0], forward[1]), (backward[0][1], backward[1][1])):
        assert same_bytes(got.scales, want.scales)
        for part in ("codes", "outer_scale", "values"):
            assert same_bytes(getattr(got, part)[:LIVE], getattr(want, part)[:LIVE])


@each_activation
def test_nan_and_nothing_else_gives_nan(name):
    z = torch.tensor([[torch.nan] * 2, [-1e4, 1e4], [1e4, -1e4]]).repeat(3, 1)[:8]
    for got in kernel_and_reference(activation.activate, z, GROUPS, name):
        assert got[:3].isnan().any(1).tolist() == [True, False, False]


@each_activation
def test_fused_quantization_follows_autograd_and_repeats_the_forward(name):
    z, dh = inputs(768, name)
    h, dz, dw = by_autograd(z, dh, name)
    forwards = kernel_and_reference(activate_quantized, z, GROUPS, name, BOTH)
    backwards = kernel_and_reference(activate_backward_quantized, Operand(z), dh, GROUPS, name, BOTH, BOTH, None)
    for forward, backward in zip(forwards, backwards, strict=True):
        assert same_bytes(backward[0].codes[:LIVE], forward.codes[:LIVE])
        for got, want in ((forward, h), (backward[1], dz)):  # codes may differ, where a value lies halfway between two
            least = error(quantize(want.float(), "nvfp4", outer="row").dequantize(), want)
            assert error(got.packed.dequantize()[:LIVE], want) < 1.01 * least
        assert error(backward[2][:LIVE], dw) < 1e-5


def test_the_operand_alone_has_the_values_of_the_codes():
    z, _ = inputs(768)
    for side in range(2):
        both = kernel_and_reference(activate_quantized, z, GROUPS, "swiglu", BOTH)[side]
        alone = kernel_and_reference(activate_quantized, z, GROUPS, "swiglu", Outputs(operand=BOTH.operand))[side]
        assert same_bytes(alone.values[:LIVE], both.values[:LIVE])


@pytest.mark.parametrize("width", [32, 288])
def test_backward_from_an_eight_bit_preactivation(width):
    (z, dh), weights = inputs(width), torch.rand(8)
    z[1], z[2] = 0, z[2] * 1e-20
    got, want = kernel_and_reference(activation.narrow, z, GROUPS)
    assert same_bytes(got.values[:LIVE], want.values[:LIVE]) and same_bytes(got.scale[:LIVE], want.scale[:LIVE])
    wide = want.values.float() * want.scale[:, None] * 8
    assert all(error(wide[row], z[row]) < 2**-4 for row in range(LIVE))
    _, dz, dw = by_autograd(wide, dh)
    for result in kernel_and_reference(activation.activate_backward, want, dh.float(), weights, GROUPS, "swiglu"):
        assert error(result[1][:LIVE], dz * weights[:LIVE, None]) < 1e-6
    for result in kernel_and_reference(activate_backward_quantized, want, dh, GROUPS, "swiglu", BOTH, BOTH, None):
        assert error(result[2][:LIVE], dw) < 1e-5
