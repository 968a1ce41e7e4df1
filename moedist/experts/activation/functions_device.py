"""The activations of functions.py in Triton. The compiler drops the derivatives where they are unused."""

import triton
import triton.language as tl

from moedist.experts.activation import functions

LIMIT, ALPHA = tl.constexpr(functions.GPT_OSS_LIMIT), tl.constexpr(functions.GPT_OSS_ALPHA)
GELU_LINEAR, GELU_CUBIC = tl.constexpr(functions.GELU_LINEAR), tl.constexpr(functions.GELU_CUBIC)


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, inner: tl.tensor, inner_slope: tl.tensor) -> tl.tuple:
    root = tl.rsqrt(1 + tl.exp2(inner * -1.4426950408889634))  # `tl.sigmoid` divides, at twice the instructions
    sigmoid = root * root
    passed = gate * sigmoid
    return passed * up, up * tl.fma(passed, (1 - sigmoid) * inner_slope, sigmoid), passed


@triton.jit
def apply(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Return h and its derivatives by `gate` and `up`. Clamps use `where`, because `minimum` would drop a NaN."""
    if ACTIVATION == "swiglu":
        h, by_gate, by_up = _gated(gate, up, gate, 1.0)
    elif ACTIVATION == "geglu":
        cdf = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        by_up = gate * cdf
        h, by_gate = by_up * up, up * (cdf + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate))
    elif ACTIVATION == "geglu_tanh":
        cubic = GELU_CUBIC * gate * gate
        h, by_gate, by_up = _gated(gate, up, gate * (cubic + GELU_LINEAR), 3 * cubic + GELU_LINEAR)
    elif ACTIVATION == "gpt_oss":
        low, clamped = (
            tl.where(gate > LIMIT, LIMIT, gate),
            tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)),
        )
        h, by_gate, by_up = _gated(low, clamped + 1, low * ALPHA, ALPHA)
        by_gate, by_up = tl.where(gate > LIMIT, 0.0, by_gate), tl.where(tl.abs(up) > LIMIT, 0.0, by_up)
    elif ACTIVATION == "identity":
        h, by_gate, by_up = up, tl.zeros_like(up), tl.zeros_like(up) + 1
    else:
        tl.static_assert(ACTIVATION == "relu2", "unknown activation")
        positive = tl.where(up < 0, 0.0, up)
        h, by_gate, by_up = positive * positive, tl.zeros_like(up), 2 * positive
    return h, by_gate, by_up
