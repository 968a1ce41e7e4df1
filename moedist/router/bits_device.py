"""Device code that reads columns of routing bitmaps."""

import triton
import triton.language as tl


@triton.jit
def load_bits(rows: tl.tensor, expert: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the bits of the experts [C], as int32 [R, C], from the bitmap rows at the pointers `rows` [R]."""
    byte = tl.load(rows[:, None] + expert[None, :] // 8, mask, other=0).to(tl.int32)
    return byte >> (expert[None, :] % 8) & 1
