"""`Coded`: one quantized matrix in the plain layout, as merging and exports pass it on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from moedist.quant.formats import BLOCK, E4M3, MXFP4, NVFP4, Format, arithmetic
from moedist.quant.formats.floats import FLT_MAX, decode_e4m3
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs
from moedist.quant.rows import amax_per_group, quantize_rows
from moedist.w4a16.tiled import CODE_BYTES, Tiled, to_tiles

E8M0_BIAS = 127
STAGGER_ROWS = 64  # the rows after which `staggered` repeats its outer scales


class Coded(NamedTuple):
    """A matrix [N, K] whose values are code × block scale × outer scale. Codes and scales are uint8.

    encode, decode: the outer scale's reciprocal and itself: [1], or one for each of several equal runs of rows. MXFP4
        has no use for them.
    """

    codes: Tensor
    scales: Tensor
    encode: Tensor
    decode: Tensor
    format: Format

    @classmethod
    def of(cls, values: Tensor, format: Format, block_rows: int = 1) -> Self:
        """Quantize as a forward does."""
        stack = values[None].contiguous()
        outer = Outer.of(amax_per_group(stack, None), format)
        packed = quantize_rows(stack, Outputs("plain", None, format), None, outer, None, block_rows).packed
        assert outer.encode is not None and outer.decode is not None
        return cls(packed.codes[0], packed.scales[0], outer.encode, outer.decode, format.stored)

    @classmethod
    def staggered(cls, values: Tensor) -> Self:
        """Quantize to FP8, with outer scales that rise from row to row over an octave.

        With one scale, many values that have been 4-bit lie on e4m3's grid too, and round back to it from a small
        update. Spread evenly between its points, they keep all of an update in the mean.
        """
        rows = values.float()
        steps = torch.arange(len(rows), dtype=torch.float32, device=rows.device) % STAGGER_ROWS / STAGGER_ROWS
        encode, decode = arithmetic.outer_scales(rows.abs().amax() * steps.exp2(), E4M3)
        return cls(
            *arithmetic.encode(rows, E4M3, (encode[:, None], decode[:, None]), "rceil", 1, None), encode, decode, E4M3
        )

    @classmethod
    def nvfp4(cls, codes: Tensor, scales: Tensor, decode: Tensor) -> Self:
        return cls(codes, scales, decode.reciprocal().clamp_max(FLT_MAX), decode, NVFP4)

    @classmethod
    def read(cls, tiled: Tiled, index: int) -> Self:
        """A copy of one matrix. Its rows are padded with zeros to whole blocks, and equal halves share a scale."""
        codes, scales = tiled._replace(tiles=tiled.tiles[index, None]).plain()
        return cls.nvfp4(codes[0], scales[0], tiled.outer_scale[index].reshape(-1).unique_consecutive())

    def write(self, tiled: Tiled, index: int) -> None:
        tiled.tiles[index] = to_tiles(self.codes[None], self.scales[None])[0]
        tiled.outer_scale.view(len(tiled.tiles), -1)[index] = self.decode

    def row_scales(self) -> Tensor:
        """The outer scale of each row, [N, 1]."""
        return self.decode.repeat_interleave(len(self.codes) // len(self.decode))[:, None]

    def values(self) -> Tensor:
        """The matrix in float32."""
        values = arithmetic.decode(self.codes, self.scales, self.format, None, 1.0)
        return values * self.row_scales() if self.format.has_outer_scale else values

    def as_mxfp4(self) -> Self:
        """The same values, of an NVFP4 matrix that `breaks_mxfp4` finds no fault with."""
        inner, outer = decode_e4m3(self.scales[:, :: MXFP4.block // BLOCK].contiguous()), self.row_scales()
        # frexp's exponent of 2ⁿ is n + 1.
        exponents = inner.frexp().exponent + outer.frexp().exponent + (E8M0_BIAS - 2)
        zero = (inner == 0) | (outer == 0) | (exponents < 0)  # e8m0 has no zero, so the codes must say it
        codes = self.codes.view(*zero.shape, -1)
        codes = torch.where(zero[..., None], codes & 0x88, codes).flatten(1)
        return self._replace(codes=codes, scales=exponents.masked_fill(zero, 0).to(torch.uint8), format=MXFP4)


def breaks_mxfp4(tiles: Tensor, outer_scale: Tensor) -> Tensor:
    """Whether a `Tiled` with these fields has a scale that MXFP4 cannot hold.

    A weight that was loaded from MXFP4 has only powers of two, and the same one for both blocks of each pair.
    """
    broken = _not_a_power_of_two(outer_scale)
    for matrix in tiles:
        first, second = matrix[..., CODE_BYTES:].unflatten(-1, (-1, 2)).unbind(-1)
        broken = broken | (first != second).any() | _not_a_power_of_two(decode_e4m3(first.contiguous()))
        if broken:
            break
    return broken


def _not_a_power_of_two(scales: Tensor) -> Tensor:
    return ((scales.frexp().mantissa != 0.5) & (scales != 0)).any()
