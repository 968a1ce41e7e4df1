"""Device code that cuts and joins matrices, since Triton has no slices."""

import triton
import triton.language as tl


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half of a matrix."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def side_by_side(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (first.shape[0], 2 * first.shape[1]))
