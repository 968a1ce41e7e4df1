"""SwiGLU in Triton. Another activation needs only another function of this shape."""

import triton
import triton.language as tl


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    """h, and its derivatives by `gate` and by `up`, which the compiler drops where they are unused."""
    root = tl.rsqrt(1 + tl.exp2(gate * -1.4426950408889634))  # `tl.sigmoid` divides, at twice the instructions
    sigmoid = root * root
    silu = gate * sigmoid
    return silu * up, up * tl.fma(silu, 1 - sigmoid, sigmoid), silu
