"""The functions of scores.py in Triton, on a tile of float32 logits (see tile_device.py)."""

import triton
import triton.language as tl

from moedist.router import scores
from moedist.router.tile_device import row_max, row_sum

EPSILON = tl.constexpr(scores.EPSILON)


@triton.jit
def softmax(x: tl.tensor, over: tl.tensor) -> tl.tensor:
    x = tl.where(over, x, -float("inf"))
    e = tl.exp(x - row_max(x))
    return tl.where(over, e * (1 / row_sum(e)), 0.0)


@triton.jit
def logsumexp(x: tl.tensor, over: tl.tensor) -> tl.tensor:
    x = tl.where(over, x, -float("inf"))
    largest = row_max(x)
    return largest + tl.log(row_sum(tl.exp(x - largest)))


@triton.jit
def score_and_slope(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tuple:
    """A sigmoid or sqrtsoftplus score, and the slope of its logarithm."""
    if FUNCTION == "sigmoid":
        e = tl.exp(-tl.abs(x))
        larger = 1 / (1 + e)
        score, slope = tl.where(x < 0, e * larger, larger), tl.where(x < 0, larger, e * larger)
    else:
        tl.static_assert(FUNCTION == "sqrtsoftplus", "unknown score function")
        # With e = exp(−|x|), softplus is max(x, 0) + e · ratio. Below zero its root is taken factor by factor, and e
        # cancels out of the slope, so nothing underflows. Dividing by u − 1 undoes the rounding of u. The two
        # `fma`s are stated, so that the top-k and its replay round alike whatever the compiler would fuse in each.
        root = tl.exp(-0.5 * tl.abs(x))
        e = root * root
        u = tl.fma(root, root, 1.0)
        ratio = tl.where(u == 1, 1.0, tl.log(u) / (u - 1))
        rest = tl.where(x < 0, ratio, tl.fma(e, ratio, x))
        score, slope = tl.where(x < 0, root, 1.0) * tl.sqrt(rest), 0.5 / (u * rest)
    return score, slope


@triton.jit
def shares(
    x: tl.tensor, chosen: tl.tensor, real: tl.tensor, FUNCTION: tl.constexpr, NORMALIZE: tl.constexpr
) -> tl.tensor:
    if FUNCTION == "softmax":
        p = softmax(x, chosen if NORMALIZE else real)
    else:
        p = tl.where(chosen, score_and_slope(x, FUNCTION)[0], 0.0)
        if NORMALIZE:
            p *= 1 / (row_sum(p) + EPSILON)
    return p


@triton.jit
def shares_backward(
    x: tl.tensor, p: tl.tensor, d_p: tl.tensor, FUNCTION: tl.constexpr, NORMALIZE: tl.constexpr
) -> tl.tensor:
    if NORMALIZE or FUNCTION == "softmax":
        d_p -= row_sum(p * d_p)
    if FUNCTION != "softmax":
        d_p *= score_and_slope(x, FUNCTION)[1]
    return p * d_p
