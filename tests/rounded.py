"""Every quantized recipe in float64, rounding where the recipe says. Only `quantize` is the package's arithmetic."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from moedist.gemm.matmul import Matmul
from moedist.quant import quantize
from moedist.quant.formats import E4M3, MXFP4
from tests.reference import HADAMARD
from tests.sides import references

OBVIOUS = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "gpt_oss": lambda gate, up: F.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),
    "relu2": lambda up: up.relu().square(),
}


def as_run(recipe, device):
    """The recipe with the tensor cores that its `matmul` comes to on this device."""
    cores = Matmul.on(device, recipe.matmul, recipe.formats.shared_fp4, exact=recipe.formats.scales_per_expert)
    return replace(recipe, matmul="fp4" if cores.native else "bf16" if cores.operand == torch.bfloat16 else "fp8")


def limit_of(recipe, device):
    """How far a layer may be from this reference. Without quantization the reference is 0.15 to 0.3 away.

    FP8 tensor cores sum in fewer bits, and one operand of a weight's gradient is rounded to e4m3 with factors in it.
    """
    return 0.06 if as_run(recipe, device).matmul == "fp8" else 0.02


def through_e4m3(q):
    """The values of NVFP4 codes as FP8 tensor cores get them."""
    bare = replace(q, outer_scale=torch.ones_like(q.outer_scale)).dequantize(torch.float64)
    return q.dequantize(torch.float64) * ((bare / 8).to(torch.float8_e4m3fn).double() * 8 / bare).nan_to_num(0)


def one_expert(recipe, activation, x, dy, w, up, down, up_bias=0, down_bias=0):
    """y and the gradients of x, w, the weights and the biases, for one expert's rows. Stochastic steps give their mean.

    `gemm` marks the values that tensor cores read, as against those that are quantized again.
    """
    noisy = recipe.gradient_rounding == "stochastic"
    formats, nvidia = recipe.formats, recipe.name == "nvfp4_nvidia"
    again = nvidia or ((recipe.requantize or recipe.matmul == "fp4") and recipe.name != "nvfp4_fp8grad")

    def q(values, format=formats.weights, gemm=True, **options):
        if format == E4M3:
            scale = (values.abs().amax(1, keepdim=True) if options.get("outer") else values.abs().max()) / 448
            return (values / scale).to(torch.float8_e4m3fn).double() * scale
        if format == MXFP4:
            return quantize(values.float(), format.name).dequantize(torch.float64)
        codes = quantize(values.float(), "nvfp4", four_over_six=format.four_over_six, **options)
        return through_e4m3(codes) if gemm and recipe.matmul == "fp8" else codes.dequantize(torch.float64)

    def bf16(values):
        return values.bfloat16().double()

    def rows(values, format=formats.hidden, gemm=True):
        return q(bf16(values), gemm=gemm) if nvidia else q(values, format, gemm, outer="row")

    def gradient(values, gemm=True):
        return values if noisy else rows(values, formats.gradients, gemm)

    def weights(weight):
        forward = q(weight, block_rows=16 if nvidia else 1)
        return forward, q(
            q(weight, gemm=False).T, formats.gradients
        ).T if again and not nvidia and not noisy else forward

    def outer_product(d_out, inputs):
        if not again:
            return d_out.T @ inputs
        left, right = (
            bf16(F.pad(side.T, (0, -len(x) % 32)).unflatten(1, (-1, 16)) @ HADAMARD.double()).flatten(1)
            for side in (d_out, inputs)
        )
        return (left if noisy else q(left, formats.gradients)) @ q(right, formats.gradients).T

    (up, up_back), (down, down_back), d_out = weights(up), weights(down), gradient(dy)
    with torch.enable_grad():
        z = bf16(rows(x, formats.tokens) @ up.T + up_bias).requires_grad_()
        h = activation(z)
    dh = bf16(d_out @ down_back)
    dz, h = torch.autograd.grad(h, z, dh)[0], h.detach()
    if nvidia:
        d_up, sides = gradient(w * dz), ((bf16(w * dz), bf16(x)), (bf16(dy), bf16(w * h)))
    else:
        d_up = w * gradient(dz)
        sides = (
            (w * gradient(dz, gemm=not again), rows(x, formats.tokens, gemm=False)),
            (w * gradient(dy, gemm=False), rows(h, gemm=not again)),
        )
    y, dw = w * (rows(h) @ down.T + down_bias), (dh * h).sum(1) + (d_out * down_bias).sum(1)
    return y, d_up @ up_back, dw, *(outer_product(*pair) for pair in sides), d_up.sum(0), (w * d_out).sum(0)


def _exactly(*tensors):
    return [tensor.detach().double().cpu() for tensor in tensors]


@references()
def all_experts(recipe, activation, x, dy, index, weights, parameters):
    """y and the gradients of x, `weights` and `parameters`: the up and down weights, and their biases if any.

    `activation` is a name in OBVIOUS, or a function of the whole pre-activation.
    """
    if isinstance(name := activation, str):
        activation = lambda z: OBVIOUS[name](*z.chunk(z.shape[1] // parameters[1].shape[2], 1))  # noqa: E731
    x, dy, weights, *parameters = _exactly(x, dy, weights, *parameters)
    y, dx, dw, *grads = (torch.zeros_like(like) for like in (x, x, weights, *parameters))
    for expert in index.unique().tolist():
        token, slot = (index.cpu() == expert).nonzero(as_tuple=True)
        own = [parameter[expert] for parameter in parameters]
        parts = one_expert(recipe, activation, x[token], dy[token], weights[token, slot, None], *own)
        y[token] += parts[0]
        dx[token] += parts[1]
        dw[token, slot] = parts[2]
        for grad, part in zip(grads, parts[3:], strict=False):
            grad[expert] = part
    return y, dx, dw, *grads


def rounded_reference(layer, x, dy, index, weights):
    """`all_experts` for the routed experts of a layer."""
    recipe, parameters = as_run(layer.config.recipe, x.device), list(layer.experts.parameters())
    return all_experts(recipe, layer.config.activation, x, dy, index, weights, parameters)


def rounded_results(layer, x, dy):
    """What `results` gives for a layer with the default rule of routing, with any shared experts and biases."""
    config, recipe = layer.config, as_run(layer.config.recipe, x.device)
    named = {name: _exactly(value)[0].requires_grad_() for name, value in layer.named_parameters()}
    x = _exactly(x)[0].requires_grad_()
    top, index = (x @ named["gate.weight"].T + named.get("gate.bias", 0)).topk(config.top_k)
    mlps = [(index, top.softmax(-1), [value for name, value in named.items() if name.startswith("experts.")])]
    if config.shared_intermediate_size:
        gate = named.get("shared_expert_gate.weight")
        weights = torch.ones_like(top[:, :1], requires_grad=True) if gate is None else (x @ gate.T).sigmoid()
        stacks = [
            [named[name] for part in parts if (name := f"shared_experts.{part}_proj.{kind}") in named]
            for kind in ("weight", "bias")
            for parts in (("gate", "up"), ("down",))
        ]
        mlps.append((index[:, :1] * 0, weights, [torch.cat(stack)[None] for stack in stacks if stack]))
    y = 0
    for index, weights, parameters in mlps:
        part, *grads = all_experts(recipe, config.activation, x, dy, index, weights, parameters)
        torch.autograd.backward([x, weights, *parameters], grads)
        y = y + part
    return [y, x.grad, *(value.grad for value in named.values())]
