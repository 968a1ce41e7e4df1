"""What `MoE.from_dense` reads from a dense gated MLP: experts that are copies of it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.activation import functions
from moedist.experts.state import parameter_names
from moedist.experts.weights import Mlp

# The linear layers of an MLP, as Llama in transformers, Phi-3 and Meta's code name them. The down projection is last.
NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w3", "w2"))
PROBES = 32


def read_dense(mlp: nn.Module, num_experts: int, top_k: int, **settings: Any) -> tuple[MoEConfig, dict[str, Tensor]]:
    """Return an `MoEConfig` with these `settings`, and a state dict in which every expert is a copy of `mlp`."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        dense = _parameters(mlp)
        activation = _activation(mlp, dense)
    hidden, width = dense.down.shape
    biased = dense.down_bias is not None
    config = MoEConfig(hidden, width, num_experts, top_k, activation=activation, mlp_bias=biased, **settings)
    rule = config.router
    if not rule.normalizes(top_k) or not rule.scaling_factor:
        raise ValueError(f"router={rule} would not give the dense output; use normalize=True and a scaling_factor ≠ 0")
    state: dict[str, Tensor] = {}
    for name, tensor in zip(parameter_names(True, True), dense, strict=True):
        if tensor is not None:
            scaled = tensor / rule.scaling_factor if name.startswith("down") else tensor
            state[f"experts.{name}"] = nn.Parameter(scaled.expand(num_experts, *tensor.shape))
    return config, state


@torch.no_grad()
def _parameters(mlp: nn.Module) -> Mlp:
    """Return `mlp`'s weights as one expert, with no leading dimension. If any layer has a bias, others get zeros."""
    for names in NAMINGS:
        layers: list[Any] = [getattr(mlp, name, None) for name in names]
        if all(isinstance(layer, nn.Linear) for layer in layers):
            break
    else:
        wanted = "; or ".join(", ".join(names) for names in NAMINGS)
        raise ValueError(f"mlp is a {type(mlp).__name__}; it must be a gated MLP with the nn.Linear layers {wanted}")
    if any(isinstance(layer.weight, DTensor) or layer.weight.is_meta for layer in layers):
        raise ValueError("mlp is sharded or on the meta device; from_dense needs its whole weights")
    *ups, down = [layer.weight.detach() for layer in layers]
    if all(layer.bias is None for layer in layers):
        return Mlp(torch.cat(ups), down)
    biases = [down.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach() for layer in layers]
    return Mlp(torch.cat(ups), down, torch.cat(biases[:-1]), biases[-1])


@torch.no_grad()
def _activation(mlp: nn.Module, dense: Mlp) -> str:
    """Find the activation with which these weights give `mlp`'s output. That also catches other steps in `mlp`."""
    up, down, up_bias, down_bias = (None if tensor is None else tensor.float() for tensor in dense)
    assert up is not None and down is not None
    x = torch.randn(PROBES, down.shape[0], generator=torch.Generator().manual_seed(0), device="cpu").to(down.device)
    x = x * 2 / (x @ up.T).std().clamp_min(1e-20)  # scale to where the activations differ most
    z = nn.functional.linear(x, up, up_bias)
    want = _forward_in_float32(mlp, x)
    errors = {
        name: (nn.functional.linear(functions.apply(z, name)[0], down, down_bias) - want).norm().item()
        for name, parts in ACTIVATIONS.items()
        if parts == 2
    }
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= 5e-3 * want.norm():  # room for TF32
        raise ValueError(f"this {type(mlp).__name__} does not compute a gated MLP with any of {', '.join(errors)}")
    return best


def _forward_in_float32(mlp: nn.Module, x: Tensor) -> Tensor:
    """Run `mlp` in float32 and without dropout, leaving its parameters and modes as they are."""
    modes = {module: module.training for module in mlp.modules()}
    try:
        wide = {name: parameter.float() for name, parameter in mlp.named_parameters()}
        return torch.func.functional_call(mlp.eval(), wide, x[None])[0]
    finally:
        for module, mode in modes.items():
            module.training = mode
