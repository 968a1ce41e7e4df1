import copy
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn

from moedist import W4A16Linear
from moedist.quant import QTensor, quantize
from moedist.w4a16.linear import MAX_DECODED_TOKENS
from tests.sides import BEST_DEVICE, error, needs_gpu, same_bytes
from tests.w4a16.test_gemm import assert_rounded


def frozen_linear(inputs=72, outputs=21, device=BEST_DEVICE, dtype=torch.bfloat16, bias=True):
    return W4A16Linear.from_linear(nn.Linear(inputs, outputs, bias, device, dtype))


def in_float64(layer, x):
    """From the state dict alone."""
    state = {name.removeprefix("weight."): value for name, value in layer.state_dict().items()}
    bias = state.pop("bias", None)
    weight = QTensor(**state, outer="tensor", layout="plain").dequantize(torch.double)[:, : layer.in_features]
    return F.linear(x.double(), weight, None if bias is None else bias.to(x.dtype).double())


def same_state(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(same_bytes(one[name], other[name]) for name in one)


def test_the_state_dict_is_what_quantize_gives_and_the_original_stays(device):
    linear = nn.Linear(2880, 24, device=device)
    before = copy.deepcopy(linear)
    state, q = W4A16Linear.from_linear(linear).state_dict(), quantize(linear.weight, "nvfp4")
    want = {
        "bias": linear.bias,
        "weight.codes": q.codes,
        "weight.scales": q.scales,
        "weight.outer_scale": q.outer_scale,
    }
    assert list(state) == list(want) and all(same_bytes(state[name], want[name]) for name in want)
    assert (
        same_state(linear, before) and linear.bias.requires_grad and state["bias"].data_ptr() != linear.bias.data_ptr()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3), (65,), (MAX_DECODED_TOKENS,), (MAX_DECODED_TOKENS + 1,)])
def test_any_batch_is_float64_but_for_the_last_rounding(leading, dtype, device):
    for layer in (frozen_linear(device=device), frozen_linear(10, 1, device, torch.float32, bias=False)):
        x = torch.randn(*leading, layer.in_features).to(device, dtype)
        y = layer(x)
        assert y.dtype == dtype and y.is_contiguous()
        assert_rounded(y.view(1, -1), in_float64(layer, x).view(1, -1))


@pytest.mark.parametrize("tokens", [3, MAX_DECODED_TOKENS + 1])
def test_large_activations_and_autocast(tokens, device):
    layer, x = frozen_linear(device=device, dtype=torch.float32), 1e6 * torch.randn(tokens, 72, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_rounded(y, in_float64(layer, x.bfloat16()))


def test_a_weight_of_zeros_and_a_new_layer_give_zeros(device):
    linear, x = nn.Linear(32, 16, False, device), torch.randn(2, 32).to(device, torch.half)
    nn.init.zeros_(linear.weight)
    assert not W4A16Linear.from_linear(linear)(x).any() and not W4A16Linear(32, 16, device=device)(x).any()


def test_saving_loading_copying_and_casting_keep_every_bit():
    layer, file = frozen_linear(), io.BytesIO()
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    copies.append(copy.deepcopy(layer).cpu().double().bfloat16().to(BEST_DEVICE))
    for device, assign in ((BEST_DEVICE, False), ("meta", True)):
        copies.append(W4A16Linear(72, 21, device=device, dtype=torch.bfloat16))
        copies[-1].load_state_dict(load(save(layer.state_dict())), assign=assign)
    copies.append(frozen_linear(device="meta").to_empty(device=BEST_DEVICE))
    copies[-1].load_state_dict(layer.state_dict())
    x = torch.randn(3, 72).to(BEST_DEVICE, torch.bfloat16)
    assert all(same_state(other, layer) and same_bytes(other.to(BEST_DEVICE)(x), layer(x)) for other in copies)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        (
            "codes",
            lambda codes: codes[1:],
            r"weight.codes is torch.uint8 \(20, 40\); it must be torch.uint8 \(21, 40\)",
        ),
        ("scales", lambda scales: scales | 0x80, "negative or NaN scale"),
        ("outer_scale", lambda outer: outer.bfloat16(), r"it must be torch.float32 \(\)"),
        ("outer_scale", lambda outer: outer * torch.nan, "NaN or infinity"),
        ("outer_scale", lambda outer: 1.0, "is a float"),
        ("scales", None, "can only be loaded together"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_no_weight(field, change, message):
    layer, state = frozen_linear(bias=False), frozen_linear(bias=False).state_dict()
    before, value = copy.deepcopy(layer), state.pop(f"weight.{field}")
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | ({f"weight.{field}": change(value)} if change else {}), strict=False)
    assert same_state(layer, before)


def test_gradients_pass_through_to_x_and_nothing_wide_is_kept(device):
    layer, x = frozen_linear(device=device), torch.randn(5, 72).to(device, torch.bfloat16).requires_grad_()
    dy, kept = torch.randn(5, 21).to(device, torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t):
        y = layer(x)
    assert error(*(torch.autograd.grad(out, x, dy.to(out.dtype))[0] for out in (y, in_float64(layer, x)))) < 0.005
    assert sum(kept) == x.numel() + 21


def test_asking_for_a_weight_gradient_is_a_clear_error():
    layer = frozen_linear()
    around = nn.Sequential(copy.deepcopy(layer).cpu())
    for ask in (layer.requires_grad_, layer.weight.requires_grad_, around.requires_grad_, lambda: layer.weight.grad):
        with pytest.raises(RuntimeError, match="frozen in 4 bits and has no gradient"):
            ask()
    assert layer.requires_grad_(False) is layer


@pytest.mark.parametrize("swapping", [False, True])
def test_no_cast_or_memory_format_touches_the_weight_or_its_guard(swapping, device):
    layer, x = frozen_linear(256, 40, device, bias=False), torch.randn(3, 256).to(device, torch.half)
    other = pickle.loads(pickle.dumps(layer))
    torch.__future__.set_swap_module_params_on_conversion(swapping)
    try:
        other.to(memory_format=torch.channels_last).type(torch.bfloat16).to(device).float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert same_state(other, layer) and same_bytes(other(x), layer(x)) and not list(other.buffers())
    for each in (other, pickle.loads(pickle.dumps(layer)), frozen_linear(device="meta").to_empty(device=device)):
        with pytest.raises(RuntimeError, match="frozen in 4 bits"):
            each.requires_grad_()


def test_loading_between_a_forward_and_its_backward_is_an_error():
    layer = frozen_linear(bias=False)
    y = layer(torch.randn(2, 72, device=BEST_DEVICE, requires_grad=True))
    layer.load_state_dict(frozen_linear(bias=False).state_dict())
    with pytest.raises(RuntimeError, match="loaded between a forward and its backward"):
        y.sum().backward()


def test_bad_input():
    linear, layer = nn.Linear(16, 4), frozen_linear(device="cpu")
    linear.weight.data[1, 2] = torch.inf
    for call, message in (
        (lambda: W4A16Linear.from_linear(linear), "linear.weight holds NaN or infinity"),
        (lambda: W4A16Linear.from_linear(nn.ReLU()), "is a ReLU; it must be an nn.Linear"),
        (lambda: W4A16Linear.from_linear(linear.double()), "dtype=torch.float64"),
        (lambda: W4A16Linear(0, 4), "in_features=0"),
        (lambda: layer(torch.zeros(2, 71)), "in_features=72"),
        (lambda: layer(torch.zeros(2, 72).long()), "x.dtype"),
        (lambda: layer(torch.zeros(2, 72, device="meta")), "x is on meta"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    layer.weight = linear.weight
    with pytest.raises(ValueError, match="weight was replaced"):
        layer(torch.zeros(2, 72))
    with pytest.raises(RuntimeError, match="assign=True"):
        frozen_linear(device="meta", bias=False).load_state_dict(frozen_linear(bias=False).state_dict())


@pytest.mark.parametrize("grad", [False, True])
def test_compiled(grad):
    layer = frozen_linear()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=not grad)
    for tokens in (1, 3, MAX_DECODED_TOKENS + 1):
        x = torch.randn(tokens, 72).to(BEST_DEVICE, torch.bfloat16).requires_grad_(grad)
        got, want = compiled(x), layer(x)
        assert same_bytes(got, want)
        assert not grad or same_bytes(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, want)))


@needs_gpu
@pytest.mark.parametrize("tokens", [5, MAX_DECODED_TOKENS + 1])
def test_a_graph_follows_new_inputs_and_newly_loaded_weights(tokens):
    layer, x = frozen_linear(2880, 40), torch.randn(tokens, 2880).to("cuda", torch.bfloat16)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.load_state_dict(frozen_linear(2880, 40).state_dict())
    x.normal_()
    graph.replay()
    assert_rounded(y, in_float64(layer, x))


@needs_gpu
def test_it_runs_on_the_current_stream_and_in_a_new_thread():
    layer, x, results = frozen_linear(), torch.zeros(5, 72).to("cuda", torch.bfloat16), []
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results.append(layer(x.fill_(1)))
    torch.cuda.synchronize()
    thread = threading.Thread(target=lambda: results.append(layer(x)))
    thread.start()
    thread.join()
    assert_rounded(torch.cat(results), in_float64(layer, x).repeat(2, 1))
