"""Comparing the parameters that an engine has loaded with the model that they came from."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from moedist.hf import InputRange

Tensors = dict[str, Tensor]
EXPERTS = re.compile(r"layers\.(\d+)\..*\bexperts\.(?:routed_experts\.)?(.*)")
E2M1 = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
LIMIT = 1e-6  # of the relative error. Engines hold the files' bytes, and only the order of two products may differ


def differences(
    held: Tensors, unquantized: Tensors, model: Any, calibration: Mapping[str, InputRange] | None
) -> Iterator[str]:
    """Say what is wrong in `held`. `unquantized` is what the engine holds of a plain save of the same model."""
    for name, value in held.items():
        if not EXPERTS.search(name) and not name.endswith(("_scale", "_zero_point")):  # those are the KV cache's
            if value.isnan().any():
                yield f"{name} was not loaded"
            elif name not in unquantized or not torch.equal(value, unquantized[name]):
                yield f"{name} differs from a plain save's"
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            own = _of_layer(held, name.split(".")[2])
            for what, got, want in _pairs(own, module, calibration[name] if calibration else None):
                if got.shape != want.shape or not (got - want).norm() <= LIMIT * want.norm():
                    yield f"{name}'s {what} {'was not loaded' if got.isnan().all() else 'is wrong'}"


def _of_layer(held: Tensors, number: str) -> Tensors:
    """A layer's stacks `w13_*` and `w2_*`. In ModelOpt's format, SGLang's Mixtral has linear layers instead."""
    own = {match[2]: value for name, value in held.items() if (match := EXPERTS.search(name)) and match[1] == number}
    if "0.w1.weight" not in own:
        return own
    experts = range(sum(name.endswith(".w1.weight") for name in own))
    return {
        f"{stack}_{kind}": torch.stack([torch.cat([own[f"{e}.{part}.{kind}"] for part in parts]) for e in experts])
        for stack, parts in (("w13", ("w1", "w3")), ("w2", ("w2",)))
        for kind in (name.removeprefix("0.w1.") for name in own if name.startswith("0.w1."))
    }


def _pairs(own: Tensors, module: Any, ranges: InputRange | None) -> Iterator[tuple[str, Tensor, Tensor]]:
    for stack, name, amax in zip(("w13", "w2"), ("gate_up_proj", "down_proj"), ranges or (None, None), strict=True):
        parts = {key.removeprefix(f"{stack}_"): value for key, value in own.items() if key.startswith(f"{stack}_")}
        want = getattr(module, name).detach()
        want = want.mT if module.is_transposed else want
        experts, rows, columns = want.shape
        yield name, _decoded(parts)[:experts, :rows, :columns], want  # an engine may pad
        if module.has_bias:
            bias = parts["bias"] if "bias" in parts else parts["weight_bias"]
            yield f"{name}_bias", bias[:, :rows].float(), getattr(module, f"{name}_bias").detach()
        if amax is not None and (scale := _outer(parts, "input_scale", "input_global_scale")) is not None:
            yield f"{name} input scale", scale, torch.full_like(scale, amax / (6 * 448))


def _outer(parts: Tensors, multiplies: str, divides: str) -> Tensor | None:
    return 1 / parts[divides] if divides in parts else parts.get(multiplies)


def _decoded(parts: Tensors) -> Tensor:
    codes, scales = parts["weight_packed" if "weight_packed" in parts else "weight"], parts.get("weight_scale")
    values = codes.float()
    if codes.dtype == torch.uint8:
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    if scales is not None:
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        values = values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
    outer = _outer(parts, "weight_scale_2", "weight_global_scale")
    return values if outer is None else values * outer.reshape(len(values), -1)[:, :1, None]  # engines keep the gate's
