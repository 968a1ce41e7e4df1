"""The layouts of layout.py in Triton."""

import triton
import triton.language as tl

from moedist.quant.formats.layout import LAYOUTS, row_unit


@triton.constexpr_function
def padded_columns(columns: int, layout: str) -> int:
    return -(-columns // LAYOUTS[layout].columns) * LAYOUTS[layout].columns


@triton.constexpr_function
def padded_height(rows: int, layout: str) -> int:
    return -(-rows // LAYOUTS[layout].rows) * LAYOUTS[layout].rows


stack_unit = triton.constexpr_function(row_unit)


@triton.jit
def scale_offset(row: tl.tensor, column: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The offset of the scale at (`row`, `column`) in a matrix that is padded to `columns`. `row` is int64."""
    r = (row & 127).to(tl.int32)
    if LAYOUT == "blocked":
        offset = (row >> 7) * (128 * columns) + ((column >> 2) * 512 + (r & 31) * 16 + (r >> 5) * 4 + (column & 3))
    elif LAYOUT == "aiter":
        within = (column & 3) * 64 + (r & 15) * 4 + (column >> 2 & 1) * 2 + (r >> 4 & 1)
        offset = (row >> 5) * (32 * columns) + ((column >> 3) * 256 + within)
    else:
        tl.static_assert(LAYOUT == "plain", "unknown layout")
        offset = row * columns + column
    return offset


@triton.jit
def load_scale_tile(
    scales: tl.tensor, rows: tl.tensor, stride: tl.tensor, column: tl.tensor, columns: tl.tensor,
    LAYOUT: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load scale bytes [R, C] from `column` on, in the rows that start at `scales`; zero from `rows` or `columns` on.

    Atoms are read whole and permuted, the form from which Triton hands them to the tensor cores as they are.
    """
    if LAYOUT == "plain":
        r, c = tl.arange(0, R)[:, None].to(tl.int64), column + tl.arange(0, C)[None, :]
        tile = tl.load(scales + r * stride + c, (r < rows) & (c < columns), other=0)
    else:
        tl.static_assert(LAYOUT == "blocked" or LAYOUT == "aiter", "unknown layout")
        HIGH: tl.constexpr = 128 if LAYOUT == "blocked" else 32
        WIDE: tl.constexpr = 4 if LAYOUT == "blocked" else 8
        r, c = tl.arange(0, R // HIGH)[:, None, None] * HIGH, column + tl.arange(0, C // WIDE)[None, :, None] * WIDE
        atoms = tl.load(scales + r * stride + c * HIGH + tl.arange(0, HIGH * WIDE)[None, None, :], c < columns, other=0)
        if LAYOUT == "blocked":
            tile = atoms.reshape(R // HIGH, C // WIDE, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(R, C)
        else:
            tile = atoms.reshape(R // HIGH, C // WIDE, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2).reshape(R, C)
    return tile
