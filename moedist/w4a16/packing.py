"""Making the NVFP4 fields of a frozen weight: from values, by a `Rounding`, or from MXFP4, which they hold exactly."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moedist.quant import quantize
from moedist.quant.formats import BLOCK, MXFP4, NVFP4, Format
from moedist.quant.formats.floats import decode_e2m1, decode_e8m0, encode_e2m1

# e4m3's powers of two run from 2⁸ down to 2⁻⁹, of which the last three are subnormal.
TOP, SPAN = 8, 17
POWERS = (1, 2, 4, *range(8, 0x79, 8))  # the e4m3 bytes of those powers, in rising order
MAX_DOUBLINGS = 3  # how often a code can be doubled: from 0.5 to 4
LEAST_TOP = TOP + 1  # the e8m0 byte of the least largest scale that leaves the outer scale a normal float32
MAGNITUDES = 0x77  # the bits of a byte's two codes without their signs


class InexactError(ValueError):
    """A frozen weight cannot hold these 4-bit values as they are."""


class Fields(NamedTuple):
    """G matrices in NVFP4: codes [G, N, K/2], block scales [G, N, K/16], and outer scales [G] or [G, 2]."""

    codes: Tensor
    scales: Tensor
    outer_scale: Tensor


class Rounding(NamedTuple):
    """How values get their codes: the 4-bit format of a recipe's weights, and how many rows share a block scale."""

    format: Format = NVFP4
    block_rows: int = 1

    def apply(self, stack: Tensor, allow_rounding: bool = False) -> Fields:
        """Quantize finite values [G, N, K]. `allow_rounding` is that of `from_mxfp4`."""
        if self.format == MXFP4:
            q = quantize(stack, MXFP4.name)
            return from_mxfp4(q.codes, q.scales, allow_rounding)
        padded, four_over_six = F.pad(stack, (0, -stack.shape[2] % BLOCK)), self.format.four_over_six
        q = quantize(padded, NVFP4.name, outer="group", block_rows=self.block_rows, four_over_six=four_over_six)
        assert q.outer_scale is not None
        return Fields(q.codes, q.scales, q.outer_scale)


def from_mxfp4(codes: Tensor, scales: Tensor, allow_rounding: bool = False) -> Fields:
    """Write MXFP4 codes [G, N, K/2] and e8m0 scales [G, N, K/32] as NVFP4 of the same values.

    Each scale becomes two e4m3 powers of two, of which a matrix's largest is 256. Blocks of zeros do not count. A block
    beyond e4m3's range has its codes halved or doubled to fit. If that changes a value, this raises `InexactError`, or
    with `allow_rounding` rounds the blocks whose scales are below 2⁻¹⁷ of the largest.
    """
    matrices = [_matrix_from_mxfp4(*each, allow_rounding) for each in zip(codes, scales, strict=True)]
    return Fields(*map(torch.stack, zip(*matrices, strict=True)))


def _matrix_from_mxfp4(codes: Tensor, scales: Tensor, allow_rounding: bool) -> tuple[Tensor, Tensor, Tensor]:
    blocks, exponents = codes.unflatten(-1, (-1, MXFP4.block // 2)), scales.int()
    live = (blocks & MAGNITUDES).amax(-1) > 0
    largest = max(int((exponents * live).max()), LEAST_TOP)
    for top in range(largest, max(largest - MAX_DOUBLINGS, LEAST_TOP) - 1, -1):
        fitted, exact = _fitted(blocks, exponents, live, top)
        if exact:
            break
    else:
        if not allow_rounding:
            span = largest - int(exponents[live].min())
            raise InexactError(f"its MXFP4 block scales span 2^{span} in one matrix, and e4m3 ones only 2^{SPAN}")
        top, fitted = largest, _fitted(blocks, exponents, live, largest)[0]
    steps = (exponents - (top - SPAN)).clamp_(0, SPAN) * live
    halves = codes.new_tensor(POWERS)[steps].repeat_interleave(MXFP4.block // BLOCK, -1)
    return fitted.flatten(-2), halves, decode_e8m0(codes.new_tensor([top - TOP]))[0]


def _fitted(blocks: Tensor, exponents: Tensor, live: Tensor, top: int) -> tuple[Tensor, bool]:
    """The codes once all scales are moved into the range that ends at `top`, and whether all values are the same."""
    shifts = (exponents - exponents.clamp(top - SPAN, top)) * live
    moved = shifts.nonzero(as_tuple=True)
    if not len(moved[0]):
        return blocks, True
    pairs = torch.stack([blocks[moved] & 15, blocks[moved] >> 4], -1)
    # Any code rounds to zero after eight halvings. Many more would underflow, and so seem exact.
    values = decode_e2m1(pairs) * decode_e8m0(127 + shifts[moved].clamp_min(-8))[:, None, None]
    pairs = encode_e2m1(values)
    return blocks.index_put(moved, pairs[..., 0] | pairs[..., 1] << 4), torch.equal(decode_e2m1(pairs), values)
