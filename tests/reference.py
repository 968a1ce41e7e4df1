"""The layer written the obvious way, in float64, sharing no code with the real one except `quantize`."""

import torch
import torch.nn.functional as F

import moedist
from moedist.quant import quantize
from tests.sides import BEST_DEVICE, references

EXACT = moedist.Recipe.named("nvfp4", matmul="bf16", gradient_rounding="nearest")
FP8 = moedist.Recipe.named("nvfp4", matmul="fp8", gradient_rounding="nearest")
SIGNS = torch.tensor([1 if sign == "+" else -1 for sign in "+++-+------+-+--"])
HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)]) * SIGNS[:, None]


def data(device=BEST_DEVICE, dtype=torch.float32, shape=(70, 64)):
    return torch.randn(shape).to(device, dtype), torch.randn(shape).to(device, dtype)


def make_layer(recipe, device="cpu", dtype=None, sizes=(64, 32, 5, 2)):
    return moedist.MoE(moedist.MoEConfig(*sizes, recipe=recipe)).to(device, dtype)


def results(layer, x, dy, **options):
    """y and the gradients of x and of every parameter."""
    x = x.detach().requires_grad_()
    y = layer(x, **options)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)]


@references()
def _nvfp4(x, outer="row"):
    return quantize(x.float(), "nvfp4", outer=outer).dequantize(torch.float64)


def _bf16(x):
    return x.bfloat16().double()


def _same(x):
    return x


def _rounded(x, forward=_same, backward=_same):
    """x rounded on the way forward, and its gradient on the way back."""
    x = x + (forward(x.detach()) - x.detach())
    if x.requires_grad:
        x.register_hook(backward)
    return x


def experts(x, index, weights, gate_up, down, quantized=False):
    """With `quantized`, this rounds where the nvfp4 recipe does with matmul="bf16" and gradient_rounding="nearest"."""
    rows, narrow = (_nvfp4, _bf16) if quantized else (_same, _same)
    if quantized:
        gate_up, down = (_rounded(weight, lambda w: _nvfp4(w, "group")) for weight in (gate_up, down))
    x, y = _rounded(x, rows), torch.zeros_like(x)
    for expert in range(len(down)):
        token, slot = (index == expert).nonzero(as_tuple=True)
        w = weights[token, slot, None]
        gate, up = _rounded(x[token] @ gate_up[expert].T, narrow, rows).chunk(2, 1)
        h = _rounded(F.silu(gate) * up * w, backward=narrow)
        h = _rounded(h, lambda h, w=w: rows(F.silu(gate) * up) * w.detach()) if quantized else h  # noqa: B023
        y = y.index_add(0, token, h @ down[expert].T)
    return _rounded(y, backward=rows)


def reference_results(layer, x, dy, quantized=False):
    x, gate, gate_up, down = (t.detach().double().cpu().requires_grad_() for t in (x, *layer.parameters()))
    top, index = (x @ gate.T).topk(layer.config.top_k)
    y = experts(x, index, top.softmax(-1), gate_up, down, quantized)
    return [y, *torch.autograd.grad(y, [x, gate, gate_up, down], dy.double().cpu())]
