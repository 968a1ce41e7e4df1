"""Device code that reads columns of routing bitmaps."""

import triton
import triton.language as tl


@triton.jit
def load_bits(rows: tl.tensor, expert: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The bits [R, C], as int32, of the experts [C] in the bitmap rows that the pointers `rows` [R] start."""
    byte = tl.load(rows[:, None] + expert[None, :] // 8, mask, other=0).to(tl.int32)
    return byte >> (expert[None, :] % 8) & 1
