"""Device code that reads and writes routing bitmaps."""

import triton
import triton.language as tl


@triton.jit
def load_bits(rows: tl.tensor, expert: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The bits [R, C], as int32, of the experts [C] in the bitmap rows that the pointers `rows` [R] start."""
    byte = tl.load(rows[:, None] + expert[None, :] // 8, mask, other=0).to(tl.int32)
    return byte >> (expert[None, :] % 8) & 1


@triton.jit
def store_bits(rows: tl.tensor, bits: tl.tensor, live: tl.tensor, E: tl.constexpr) -> None:
    """Pack int32 bits [R, C], C being at least E and 8, into the bitmap rows that the pointers `rows` [R] start."""
    R: tl.constexpr = bits.shape[0]
    BYTES: tl.constexpr = bits.shape[1] // 8
    packed = tl.sum(tl.reshape(bits, (R, BYTES, 8)) << tl.arange(0, 8)[None, None, :], 2)
    byte = tl.arange(0, BYTES)[None, :]
    tl.store(rows[:, None] + byte, packed.to(tl.uint8), live[:, None] & (byte * 8 < E))
