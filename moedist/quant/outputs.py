"""What the quantizing and gathering kernels write: codes, the same rows decoded for a GEMM, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from moedist.quant.formats import E4M3_GAIN, NVFP4, Format, arithmetic
from moedist.quant.formats.layout import laid_out_shape, lay_out
from moedist.quant.groups import Groups
from moedist.quant.qtensor import QTensor, per_row


def gain(dtype: torch.dtype) -> float:
    """The factor by which an operand of this dtype is scaled down to fit its range, and which the GEMM restores."""
    return E4M3_GAIN if dtype == torch.float8_e4m3fn else 1.0


@dataclass(frozen=True)
class Operand:
    """A GEMM's input, which stands for values × gain(values.dtype) × scale. `scale` is per row or per group."""

    values: Tensor
    scale: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.values.device


@dataclass(frozen=True)
class Outputs:
    """What a kernel writes: codes with scales in `layout`, and values in the dtype `operand`. None omits either."""

    layout: str | None = None
    operand: torch.dtype | None = None
    format: Format = NVFP4
    scale_rounding: str = "rceil"

    @property
    def codes_are_operand(self) -> bool:
        return not self.format.block and self.layout is not None and self.operand == torch.float8_e4m3fn


@dataclass(frozen=True)
class Quantized:
    """The buffers that `outputs` asked for. Read them as `packed` or as `operand`."""

    codes: Tensor | None
    scales: Tensor | None
    outer_scale: Tensor | None
    values: Tensor | None
    outer: str | None
    outputs: Outputs
    groups: Groups | None

    @property
    def packed(self) -> QTensor:
        assert self.codes is not None and self.scales is not None and self.outputs.layout is not None
        return QTensor(
            codes=self.codes,
            scales=self.scales,
            outer_scale=self.outer_scale,
            format=self.outputs.format.stored.name,
            outer=self.outer,
            layout=self.outputs.layout,
            groups=self.groups,
        )

    @property
    def operand(self) -> Operand:
        assert self.values is not None
        return Operand(self.values, self.outer_scale)

    @classmethod
    def empty(
        cls, shape: Sequence[int], like: Tensor, outputs: Outputs, groups: Groups | None, outer: str | None = "row",
        outer_scale: Tensor | None = None,
    ) -> Self:  # fmt: skip
        """Allocate buffers for a kernel to fill. Outer scales get one only if they are per row and not given."""
        (*rows, width), format = shape, outputs.format
        codes = scales = values = None
        if outputs.layout:
            codes = like.new_empty(*rows, width * format.code_bits // 8, dtype=torch.uint8)
            scales = codes.new_empty(laid_out_shape((*rows, format.scale_columns(width)), groups, outputs.layout))
        if outputs.operand and codes is not None and outputs.codes_are_operand:
            values = codes.view(outputs.operand)
        elif outputs.operand:
            values = like.new_empty(*shape, dtype=outputs.operand)
        if outer == "row" and outer_scale is None:
            outer_scale = like.new_empty(rows, dtype=torch.float32)
        return cls(codes, scales, outer_scale, values, outer, outputs, groups)

    @classmethod
    def of(
        cls, codes: Tensor, scales: Tensor, outputs: Outputs, groups: Groups | None, outer: str | None,
        outer_scale: Tensor | None,
    ) -> Self:  # fmt: skip
        """Build a reference's result from its codes and plain scales [..., N, ·]."""
        values = None
        if outputs.operand:
            per = None if outer_scale is None else per_row(outer_scale, outer, codes.shape, groups)[..., None]
            values = arithmetic.decode(codes, scales, outputs.format, per, 1 / gain(outputs.operand)).to(
                outputs.operand
            )
        if outputs.layout is None:
            return cls(None, None, outer_scale, values, outer, outputs, groups)
        codes = codes if groups is None else groups.without_tail(codes)
        return cls(codes, lay_out(scales, groups, outputs.layout), outer_scale, values, outer, outputs, groups)
