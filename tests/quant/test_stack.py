import pytest
import torch

from moedist.quant import quantize
from moedist.quant.formats import FORMATS
from moedist.quant.outputs import Outputs
from moedist.quant.stack import quantize_stack
from moedist.runtime.sizes import cdiv
from tests.sides import GPU, kernel_and_reference, kernels, needs_gpu, same_bytes


@pytest.mark.parametrize(("keep", "format"), [(True, "nvfp4"), (False, "nvfp4"), (True, "mxfp4")])
@pytest.mark.parametrize(
    ("shape", "dtype", "operand"),
    [
        ((1, 32, 32), torch.float16, torch.bfloat16),
        ((5, 224, 160), torch.bfloat16, torch.float8_e4m3fn),
        ((3, 512, 64), torch.float32, torch.float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("slack", [0, 3, 1000])
def test_kernel_matches_reference_however_far_the_amax_runs_ahead(
    slack, shape, dtype, operand, keep, format, monkeypatch
):
    monkeypatch.setattr(pytest.importorskip("moedist.quant.stack_kernel"), "SLACK_CHUNKS", slack)
    x = torch.randn(shape) * torch.randn(shape[0], 1, 1).mul(3).exp()
    x[:, -1, -1] *= 9
    got, want = kernel_and_reference(
        quantize_stack, x.to(dtype), Outputs("plain" if keep else None, operand, FORMATS[format])
    )
    for part in ("outer_scale", "values", "codes", "scales")[: 4 if keep else 2]:
        assert same_bytes(getattr(got, part), getattr(want, part))


@pytest.mark.timeout(120)
@pytest.mark.parametrize("format", ["nvfp4", "nvfp4_4over6"])
def test_a_program_does_not_wait_forever_for_one_that_has_not_started(format, monkeypatch):
    """With no lag, each program needs the amax of its own chunk and of later ones, as if they started backwards."""
    module = pytest.importorskip("moedist.quant.stack_kernel")
    x = torch.randn((3, 4096, 4128) if GPU else (2, 200, 160), dtype=torch.bfloat16)
    x[:, -1, -1] = torch.arange(len(x)) + 7
    monkeypatch.setattr(module, "SLACK_CHUNKS", -cdiv(x[0].nbytes, module.CHUNK_BYTES))
    monkeypatch.setattr(module, "PATIENCE", module.PATIENCE if GPU else 3)
    got, want = kernel_and_reference(quantize_stack, x, Outputs("plain", torch.float8_e4m3fn, FORMATS[format]))
    for part in ("outer_scale", "values", "codes", "scales"):
        assert same_bytes(getattr(got, part), getattr(want, part))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_four_over_six_in_several_steps_a_chunk(dtype):
    x = torch.randn((6, 1000, 2048) if GPU else (2, 130, 160)).to(dtype)
    x[:, 60:125:16] *= 1e-5  # their scales are subnormal, so the steps that hold them are done again
    got, want = kernel_and_reference(quantize_stack, x, Outputs("plain", torch.float8_e4m3fn, FORMATS["nvfp4_4over6"]))
    assert all(same_bytes(getattr(got, part), getattr(want, part)) for part in ("values", "codes", "scales"))


def test_a_value_that_is_not_finite_spoils_only_its_matrix(device):
    x = torch.randn(5, 160, 128, device=device)
    x[0, 3, 3], x[1, 150, 3], x[2, 9, 9], x[3] = torch.nan, -torch.nan, -torch.inf, 0
    back = quantize_stack(x, Outputs("plain", torch.bfloat16)).packed.dequantize()
    assert back.isnan().flatten(1).float().mean(1).tolist() == [1, 1, 1, 0, 0]
    assert not back[3].any()


@needs_gpu
@pytest.mark.parametrize("shape", [(128, 1536, 2048), (1024, 32, 64), (9, 28672, 8448)])
def test_programs_that_run_together_agree_with_two_passes(shape):
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    x[:, -1, -1] = torch.arange(len(x)) + 7  # the amax is the last thing to be read
    want = quantize(x, "nvfp4", outer="group")
    with kernels():
        for _ in range(5):
            got = quantize_stack(x, Outputs("plain", torch.float8_e4m3fn))
            assert all(torch.equal(getattr(got, p), getattr(want, p)) for p in ("codes", "scales", "outer_scale"))
