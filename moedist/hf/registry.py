"""Reading a module of transformers' experts registry by its attributes: its sizes, layout and activation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moedist.config import ACTIVATIONS, MoEConfig
from moedist.experts.activation import functions
from moedist.experts.state import ExpertState, parameter_names
from moedist.experts.weights import Storage
from moedist.hf import compat

FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")  # set on every module of the experts registry
PROBES = 8192


def in_registry(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in FLAGS)


def stored_names(module: Any) -> tuple[str, ...]:
    return parameter_names(module.has_gate, module.has_bias)


@torch.no_grad()
def name_of_activation(function: Callable[[Tensor], Tensor], parts: int, width: int, interleaved: bool) -> str | None:
    """Name the activation of ours that `function` computes on rows of `parts` × `width` values, or return None.

    It goes by the values, from 0.01 to a million, since neither a class nor a setting shows a clamp.
    """
    shape, options = (PROBES // width + 1, parts, width), {"device": "cpu", "dtype": torch.float32}
    draws = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0), **options)  # type: ignore[call-overload]
    z = 10 ** (8 * draws[0] - 2) * (draws[1] - 0.5).sign()
    got = function((z.mT if interleaved else z).flatten(1).clone())
    limit = 1e-5 * (z[:, 0].abs() + 1) * (z[:, -1].abs() + 1)
    for name in (name for name, count in ACTIVATIONS.items() if count == parts):
        if got.shape == limit.shape and ((got - functions.apply(z.flatten(1), name)[0]).abs() <= limit).all():
            return name
    return None


def describe(module: Any, **settings: Any) -> ExpertState:
    """Build the state with which moedist computes what a registry module did. `settings` go to its `MoEConfig`."""
    _check_parameters(module)
    experts, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    function, parts, interleaved = partial(_activate, module), 2 if module.has_gate else 1, not module.is_concatenated
    known = None if list(module.buffers()) else name_of_activation(function, parts, width, interleaved)
    activation = known or ("swiglu" if module.has_gate else "relu2")  # if unfused, it gives only the number of parts
    settings = {"top_k": 1, "activation": activation, "mlp_bias": module.has_bias} | settings
    config = MoEConfig(hidden, width, experts, **settings)
    storage = Storage(module.is_transposed, interleaved and known is not None)  # an unfused one takes z as stored
    return ExpertState(config, storage, None if known else function)


def _activate(module: Any, z: Tensor) -> Tensor:
    return compat.apply_gate(module, z) if module.has_gate else module.act_fn(z)


def _check_parameters(module: nn.Module) -> None:
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError("it normalizes each expert's output, which moedist does not")
    found, names = dict(module.named_parameters()), stored_names(module)
    if found.keys() != set(names):
        advice = ". Load a quantized checkpoint with moedist.hf.from_pretrained" * any("scale" in n for n in found)
        raise ValueError(f"it has the parameters {', '.join(found)}; moedist takes exactly {', '.join(names)}{advice}")
    for name, parameter in found.items():
        if parameter.itemsize not in (2, 4) or not parameter.is_floating_point():
            raise ValueError(f"its {name} is {parameter.dtype}; it must be bf16, fp16 or fp32")
