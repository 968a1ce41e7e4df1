"""Layers with adapters, and what they should give: float64 on the dequantized weights, with B·A added to them."""

import torch

import moedist
from moedist.experts.shared import SharedExperts, all_expert_layers
from moedist.experts.state import mlp_of
from moedist.w4a16.weight import FrozenWeight
from tests.rounded import OBVIOUS

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 32, 4, 2


def plain(recipe="bf16", device="cpu", dtype=torch.float32, sizes=(HIDDEN, WIDTH), **options):
    torch.manual_seed(0)
    layer = moedist.MoE(moedist.MoEConfig(*sizes, EXPERTS, TOP_K, recipe=recipe, **options))
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return layer.to(device, dtype)


@torch.no_grad()
def with_adapters(model, update=0.5, rank=4, alpha=8):
    """Add adapters whose terms have about `update` times the weights' norm, and let the routers train too."""
    moedist.add_adapters(model, rank, alpha)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_A"):
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * (3 * parameter.shape[2]) ** -0.5)
        elif name.endswith("lora_B"):
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * update * rank**0.5 / alpha)
        elif name.endswith("gate.weight"):
            parameter.requires_grad_()
    return model


def batch(count, device="cpu", dtype=torch.float32, seed=2):
    """Tokens, and the gradient of their outputs."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, HIDDEN, generator=generator).to(device, dtype) for _ in range(2)]


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def results(layer, x, dy):
    """y, dx and the gradient of each trained parameter, by name."""
    layer.zero_grad()
    y = layer(x := x.detach().requires_grad_())
    y.backward(dy)
    return {"y": y.detach(), "dx": x.grad, **gradients(layer)}


def exact_results(layer, x, dy):
    """`results` for a `MoE` with the default rule of routing. Of its experts, only the adapters may be trained."""
    exact = {each: each.detach().cpu().double().requires_grad_() for each in layer.parameters() if each.requires_grad}

    def value(held):
        whole = held.dequantize() if isinstance(held, FrozenWeight) else held
        return exact[held] if held in exact else whole.detach().cpu().double()

    x = x.detach().cpu().double().requires_grad_()
    top, index = (x @ value(layer.gate.weight).T).topk(TOP_K)
    y = 0
    for experts, state in all_expert_layers(layer).items():
        shared = isinstance(experts, SharedExperts)
        up, down, *biases = (
            0 if each is None else value(each) for each in (experts.mlp() if shared else mlp_of(experts))
        )
        up, down = (
            weight if term is None else weight + term.scale * value(term.b) @ value(term.a)
            for weight, term in zip((up, down), state.adapters(experts) or (None, None), strict=True)
        )
        z = torch.einsum("th,enh->ten", x, up) + biases[0]
        h = OBVIOUS[layer.config.activation](*z.chunk(up.shape[1] // down.shape[2], 2))
        weights = x.new_ones(len(x), 1) if shared else x.new_zeros(len(x), EXPERTS).scatter(1, index, top.softmax(1))
        y = y + (weights[:, :, None] * (torch.einsum("tei,ehi->teh", h, down) + biases[1])).sum(1)
    y.backward(dy.cpu().double())
    return {"y": y.detach(), "dx": x.grad} | {n: exact[p].grad for n, p in layer.named_parameters() if p in exact}
