import itertools

import numpy as np
import pytest
import torch

from moedist import RouterConfig
from moedist.router.gate.function import apply_gate, gate_backward, gate_forward
from moedist.router.gate.gemm import gate_gemm
from moedist.runtime.replay import cache
from tests.sides import GPU, all_same, error, forget_recordings, kernels, needs_gpu, same_bytes, without_replay

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
PRODUCTS = ("logits", "dgrad", "wgrad")
USUAL = [(BF16, BF16), (F32, F32), (BF16, F32)]  # of x and of the weight


def name(value):
    return str(value).replace("torch.", "")


def operands(product, tokens, hidden, experts, dtypes, device, draw=torch.randn):
    """As the gate passes them."""
    x, weight = (
        draw(rows, hidden, device=device).to(dtype) for rows, dtype in zip((tokens, experts), dtypes, strict=True)
    )
    d_logits = draw(tokens, experts, device=device).to(x.dtype if x.dtype == weight.dtype else F32)
    return {"logits": (x, weight.T), "dgrad": (d_logits, weight), "wgrad": (d_logits.T, x)}[product]


def float32_error(a, b, product):
    return error(gate_gemm(a, b, F32, product), a.double() @ b.double())


@pytest.fixture
def tensor_cores(monkeypatch):
    """The kernels' device. The interpreter's dot, whose order of summation depends on the row, truncates as a GPU's."""

    def dot(_, a, b, acc, *options):
        left, right, total = interpreter.widen(a).astype(np.float64), interpreter.widen(b), acc.data
        for k in range(0, len(right), 16):
            exact = left[:, k : k + 16] @ right[k : k + 16] + total
            total = (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
        return interpreter.TensorHandle(total, acc.dtype.scalar)

    with kernels() as device:
        if not GPU:
            from tests import interpreter

            monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
        yield device


@pytest.mark.parametrize("dtypes", list(itertools.product((F16, BF16, F32), repeat=2)), ids=name)
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_pair_of_dtypes_has_float32_s_accuracy(product, dtypes, device):
    """Leaving out any one product of pieces would give more than 1e-6."""
    assert float32_error(*operands(product, 150, 144, 80, dtypes, device), product) < 4e-7


@pytest.mark.parametrize("sizes", [(0, 16, 5), (1, 24, 1), (333, 7, 3)], ids=name)
@pytest.mark.parametrize("dtypes", USUAL, ids=name)
@pytest.mark.parametrize("product", PRODUCTS)
def test_odd_sizes_and_a_result_that_is_rounded_once(product, dtypes, sizes, device):
    a, b = operands(product, *sizes, dtypes, device, lambda *shape, device: torch.randint(-99, 99, shape).to(device))
    for dtype in (F32, BF16):  # these sums are exact in float32
        assert torch.equal(gate_gemm(a, b, dtype, product), (a.double() @ b.double()).to(dtype))


@pytest.mark.parametrize("product", PRODUCTS)
def test_operands_may_have_any_strides(product, device):
    a, b = torch.randn(40, 101, device=device), torch.randn(50, 37, device=device).bfloat16()
    for left, right in ((a[:, 1::2], b[:, 1:]), (a[:1, :50].expand(9, 50), b.T.contiguous().T), (b, a[:37])):
        assert float32_error(left, right, product) < 4e-7


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=name)
def test_the_pieces_are_exact_over_float32_s_range(dtype, device):
    x = torch.randn(60, 16, device=device) * torch.logspace(-25, 37, 60, device=device)[:, None]
    x[-1, 0] = torch.finfo(F32).max
    assert same_bytes(gate_gemm(x, torch.eye(16, device=device, dtype=dtype), F32, "logits"), x)


@pytest.mark.parametrize("dtypes", [*USUAL, (F16, F32)], ids=name)
@pytest.mark.parametrize("product", PRODUCTS)
def test_inf_and_nan_reach_only_their_own_row_or_column(product, dtypes, device):
    a, b = operands(product, 150, 144, 80, dtypes, device)
    b[3, 0] = 1  # whose later pieces are zero
    clean = gate_gemm(a, b, F32, product)
    a[1, 3], a[2, -1], a[4, 0], b[7, 5] = torch.inf, torch.nan, -torch.inf, torch.inf
    got, want = gate_gemm(a, b, F32, product), (a.double() @ b.double()).float()
    torch.testing.assert_close(got, torch.where(want.isfinite(), clean, want), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtypes", USUAL, ids=name)
def test_a_token_s_logits_do_not_depend_on_its_batch(dtypes, tensor_cores):
    x, weight = operands("logits", 150, 144, 80, dtypes, tensor_cores)
    whole = gate_gemm(x, weight, F32, "logits")
    for rows in (slice(77, 78), slice(3, 140)):
        assert same_bytes(gate_gemm(x[rows], weight, F32, "logits"), whole[rows])


@pytest.mark.parametrize("dtypes", USUAL, ids=name)
def test_a_long_sum_of_positive_terms_does_not_drift(dtypes, tensor_cores):
    assert float32_error(*operands("logits", 16, 7168, 16, dtypes, tensor_cores, torch.rand), "logits") < 4e-7


def test_one_recording_without_torch_s_products_or_casts_serves_all_token_counts():
    def step(x, weight, d_weights):
        weights, _, logits = apply_gate(x, weight, None, None, None, None, 2, RouterConfig()._text)
        return logits, *torch.autograd.grad(weights, (x, weight), d_weights)

    forget_recordings()
    with kernels(replay=True) as device:
        weight = torch.randn(16, 32, device=device, requires_grad=True)
        for tokens in (7, 16, 200):
            x = torch.randn(tokens, 32, device=device, dtype=BF16, requires_grad=True)
            args = x, weight, torch.randn(tokens, 2, device=device)
            with without_replay():
                want = step(*args)
            assert all_same(step(*args), want)
    for stage in (gate_forward, gate_backward):
        (replay,) = next(found for each, found in cache.RECORDINGS.items() if each.__name__ == stage.__name__)
        assert not [value for value in replay.__globals__.values() if "aten" in repr(value)]


@needs_gpu
@pytest.mark.parametrize("draw", [torch.randn, torch.rand], ids=["centred", "positive"])
@pytest.mark.parametrize("sizes", [(4096, 2048, 128), (65536, 1024, 16), (16384, 7168, 512)], ids=name)
@pytest.mark.parametrize("dtypes", USUAL, ids=name)
@pytest.mark.parametrize("product", PRODUCTS)
def test_at_real_sizes_the_error_is_that_of_torch_s_float32(product, dtypes, sizes, draw):
    """Positive terms show a truncated running sum the most. `-s` prints both errors."""
    a, b = operands(product, *sizes, dtypes, "cuda", draw)
    want, got = a.double() @ b.double(), gate_gemm(a, b, F32, product)
    ours, torchs = (((each - want).norm() / want.norm()).item() for each in (got, a.float() @ b.float()))
    print(f"relative error {ours:.1e}, and torch's {torchs:.1e}")
    assert ours < max(2 * torchs, 4e-7) and torch.equal(got, gate_gemm(a, b, F32, product))


@needs_gpu
def test_offsets_beyond_32_bits():
    x = torch.empty(2**31 + 2**25, device="cuda", dtype=BF16).view(-1, 2**24)[:, :64].normal_()
    weight, d_logits = torch.randn(16, 64, device="cuda"), torch.randn(len(x), 16, device="cuda")
    assert float32_error(x, weight.T, "logits") < 4e-7 and float32_error(d_logits.T, x, "wgrad") < 4e-7
