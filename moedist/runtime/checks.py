"""Argument checks whose errors name the argument, its value and what would work."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name}={value!r} is not supported; use one of {', '.join(map(repr, choices))}")


def check_integer(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name}={value!r} must be an integer {bounds}")


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not -math.inf < value < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number")
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name}={value!r} must be {bounds}")


def check_multiple(name: str, value: int, unit: int, reason: str) -> None:
    if value % unit:
        below = value // unit * unit
        nearest = f"{below} or {below + unit}" if below else unit
        raise ValueError(f"{name}={value} must be a multiple of {unit} {reason}; {nearest} would work")


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; it must be an nn.Module, such as an nn.ModuleList")


def check_tensor(name: str, value: object, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> None:
    if isinstance(value, torch.Tensor):
        if (value.dtype, value.shape, value.device) == (dtype, tuple(shape), device):
            return
        found = f"{value.dtype} {tuple(value.shape)} on {value.device}"
    else:
        found = f"a {type(value).__name__}"
    raise ValueError(f"{name} is {found}; it must be {dtype} {tuple(shape)} on {device}")


def check_tokens(x: torch.Tensor, width: int, weight: Any, name: str = "hidden_size") -> None:
    """Raise unless a layer with this weight can take x [..., width]. A frozen weight has no dtype to check."""
    if x.ndim == 0 or x.shape[-1] != width:
        raise ValueError(f"x has the shape {tuple(x.shape)}; its last dimension must be {name}={width}")
    if x.dtype not in FLOAT_DTYPES:
        check_choice("x.dtype", x.dtype, FLOAT_DTYPES)
    if isinstance(weight, torch.Tensor) and weight.dtype not in FLOAT_DTYPES:
        check_choice("the layer's dtype", weight.dtype, FLOAT_DTYPES)
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}; it must be on the layer's device, {weight.device}")
