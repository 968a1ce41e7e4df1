"""The activation functions, by their names in `config.ACTIVATIONS`. Their Triton side is functions_device.py.

Each takes float32 `gate` and `up`, and gives h and its derivatives by both. An ungated one reads `up` alone.
"""

import math

import torch
from torch import Tensor

from moedist.config import ACTIVATIONS

GPT_OSS_LIMIT, GPT_OSS_ALPHA = 7.0, 1.702
# GELU's tanh form is x · sigmoid(GELU_LINEAR · x + GELU_CUBIC · x³).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
PARTS = ACTIVATIONS | {"identity": 1}  # the identity is for unfused.py

Values = tuple[Tensor, Tensor, Tensor]


def _gated(gate: Tensor, up: Tensor, inner: Tensor, inner_slope: Tensor | float) -> Values:
    """Return h = gate · sigmoid(inner) · up and its derivatives, given `inner_slope`, that of `inner` by `gate`."""
    sigmoid = inner.sigmoid()
    passed = gate * sigmoid
    return passed * up, up * (sigmoid + passed * (1 - sigmoid) * inner_slope), passed


def swiglu(gate: Tensor, up: Tensor) -> Values:
    return _gated(gate, up, gate, 1.0)


def geglu(gate: Tensor, up: Tensor) -> Values:
    cdf, density = torch.special.ndtr(gate), (-0.5 * gate * gate).exp() / math.sqrt(2 * math.pi)
    return gate * cdf * up, up * (cdf + gate * density), gate * cdf


def geglu_tanh(gate: Tensor, up: Tensor) -> Values:
    cubic = GELU_CUBIC * gate * gate
    return _gated(gate, up, gate * (GELU_LINEAR + cubic), GELU_LINEAR + 3 * cubic)


def gpt_oss(gate: Tensor, up: Tensor) -> Values:
    low = gate.clamp(max=GPT_OSS_LIMIT)
    h, by_gate, by_up = _gated(low, up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT) + 1, GPT_OSS_ALPHA * low, GPT_OSS_ALPHA)
    return h, by_gate.masked_fill(gate > GPT_OSS_LIMIT, 0), by_up.masked_fill(up.abs() > GPT_OSS_LIMIT, 0)


def relu2(gate: Tensor, up: Tensor) -> Values:
    positive = up.relu()
    return positive * positive, torch.zeros_like(up), 2 * positive


def identity(gate: Tensor, up: Tensor) -> Values:
    return up, torch.zeros_like(up), torch.ones_like(up)


FUNCTIONS = {function.__name__: function for function in (swiglu, geglu, geglu_tanh, gpt_oss, relu2, identity)}


def apply(z: Tensor, activation: str) -> tuple[Tensor, list[Tensor]]:
    """Return h, and its derivatives by each half of z [P, 2I], or by z [P, I] if there is no gate."""
    parts = z.float().chunk(PARTS[activation], 1)
    h, *slopes = FUNCTIONS[activation](parts[0], parts[-1])
    return h, slopes[-len(parts) :]
