"""Device code for kernels that hold whole rows of experts.

A tile is [8, ROWS, BYTES], with expert 8·b + j of row r at [j, r, b]. Triton spreads the last axes over the threads, so
each thread has the experts of whole bitmap bytes, and packing, unpacking and most of a reduction stay in its registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from moedist.runtime.sizes import cdiv, next_power_of_2

WARP_BYTES = 32


def row_tiling(tokens: int, experts: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the launch options. Up to 512 experts a program is one warp, whose reductions need no barrier."""
    experts = int(experts)
    width = next_power_of_2(cdiv(experts, 8))
    rows = max(1, WARP_BYTES // width)
    return (cdiv(tokens, rows),), {"E": experts, "ROWS": rows, "BYTES": width, "num_warps": cdiv(width, 64)}


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """An optional argument as these kernels read it."""
    return None if tensor is None else tensor.contiguous()


@triton.jit
def locate(tokens: tl.tensor, ROWS: tl.constexpr, BYTES: tl.constexpr) -> tl.tuple:
    """This program's rows [1, ROWS, 1], which of them exist, and the first expert of each byte [1, 1, BYTES]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    return row, row < tokens, 8 * tl.arange(0, BYTES)[None, None, :]


@triton.jit
def unmasked(mask: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The `live` rows that are True in the token mask, if there is one."""
    if mask is not None:
        live &= tl.load(mask + row, live, other=0) != 0
    return live


@triton.jit
def columns(first: tl.tensor, COUNT: tl.constexpr = 8) -> tl.tensor:
    """The COUNT experts from each `first` on."""
    return first + tl.arange(0, COUNT)[:, None, None]


@triton.jit
def row_max(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(x, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def load_rows(rows: tl.tensor, first: tl.tensor, end: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Load float32 values from the pointers `rows`, zero from `end` on. A load over 16 bytes would span threads."""
    low, high = columns(first, 4), columns(first + 4, 4)
    both = tl.join(tl.load(rows + low, live & (low < end), other=0), tl.load(rows + high, live & (high < end), other=0))
    return tl.reshape(tl.permute(both, (3, 0, 1, 2)), (8, both.shape[1], both.shape[2])).to(tl.float32)


@triton.jit
def store_rows(rows: tl.tensor, x: tl.tensor, first: tl.tensor, end: tl.tensor, live: tl.tensor) -> None:
    halves = tl.split(tl.permute(tl.reshape(x, (2, 4, x.shape[1], x.shape[2])), (1, 2, 3, 0)))
    for half in tl.static_range(2):
        expert = columns(first + 4 * half, 4)
        tl.store(rows + expert, halves[half], live & (expert < end))


@triton.jit
def load_chosen(bitmap: tl.tensor, row: tl.tensor, live: tl.tensor, first: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Load the bitmap as a boolean tile of the chosen experts. Padding bits are ignored."""
    byte = tl.load(bitmap + row * ((E + 7) // 8) + first // 8, live & (first < E), other=0).to(tl.int32)
    return (byte >> columns(0) & 1 == 1) & (columns(first) < E)


@triton.jit
def as_bytes(chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, 1 << columns(0), 0), 0, keep_dims=True)


@triton.jit
def store_chosen(
    bitmap: tl.tensor, chosen: tl.tensor, row: tl.tensor, live: tl.tensor, first: tl.tensor, E: tl.constexpr
) -> None:
    tl.store(bitmap + row * ((E + 7) // 8) + first // 8, as_bytes(chosen).to(tl.uint8), live & (first < E))


@triton.jit
def first_slots(chosen: tl.tensor) -> tl.tensor:
    """For each byte [1, ROWS, BYTES], the count of chosen experts below it."""
    per_byte = tl.sum(chosen.to(tl.int32), 0)  # no `keep_dims`: Triton 3.6 scans wrongly where threads hold copies
    return (tl.cumsum(per_byte, 1) - per_byte)[None, :, :]


@triton.jit
def store_slots(rows: tl.tensor, x: tl.tensor, chosen: tl.tensor, K: tl.constexpr) -> None:
    """Pack the chosen experts' 32-bit values into rows of K slots.

    It goes bit by bit, since a scattered access to a whole tile would change its layout through shared memory.
    """
    slot, byte = first_slots(chosen), as_bytes(chosen)
    for bit in tl.static_range(8):
        present = byte >> bit & 1
        value = tl.sum(tl.where(columns(0) == bit, x.to(tl.int32, bitcast=True), 0), 0, keep_dims=True)  # one register
        tl.store(rows + slot, value.to(x.dtype, bitcast=True), (present == 1) & (slot < K))
        slot += present


@triton.jit
def clear_slots(rows: tl.tensor, count: tl.tensor, live: tl.tensor, K: tl.constexpr, VALUE: tl.constexpr = 0) -> None:
    """Write VALUE after each row's first `count` slots."""
    spare = tl.arange(0, triton.next_power_of_2(K))[None, None, :]
    tl.store(rows + spare, VALUE, live & (spare >= count) & (spare < K))


@triton.jit
def load_slots(rows: tl.tensor, chosen: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Undo `store_slots`, giving zeros for the experts that are not chosen."""
    slot, byte, x = first_slots(chosen), as_bytes(chosen), tl.zeros(chosen.shape, rows.dtype.element_ty)
    for bit in tl.static_range(8):
        present = byte >> bit & 1
        x = tl.where(columns(0) == bit, tl.load(rows + slot, (present == 1) & (slot < K), other=0), x)
        slot += present
    return x
