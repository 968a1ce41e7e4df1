"""What the quantizing and gathering kernels write: 4-bit rows, the same rows decoded for a GEMM, or both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from moedist.quant import nvfp4
from moedist.quant.groups import Groups
from moedist.quant.layout import blocked_shape, to_blocked
from moedist.quant.qtensor import QTensor

# code × block scale reaches 2688, so e4m3 operands, which end at 448, hold an eighth of it.
E4M3_GAIN = 8.0


def gain(dtype: torch.dtype) -> float:
    """The constant by which an operand of this dtype is too small."""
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
    """What to write: codes with scales in `layout`, and values decoded to `operand`. None leaves either out."""

    layout: str | None = None
    operand: torch.dtype | None = None


def decode_operand(codes: Tensor, scales: Tensor, dtype: torch.dtype, factor: Tensor | float = 1.0) -> Tensor:
    """Codes [R, K/2] and plain scales, with a factor per row [R, 1], as the values of an `Operand`."""
    return nvfp4.decode(codes, nvfp4.decode_e4m3(scales) * factor / gain(dtype)).to(dtype)


@dataclass(frozen=True)
class Encoded:
    """The buffers that `Outputs` asked for. Read them as `packed` or as `operand`."""

    codes: Tensor | None
    scales: Tensor | None
    outer_scale: Tensor
    values: Tensor | None
    outer: str
    layout: str | None
    groups: Groups | None

    @property
    def packed(self) -> QTensor:
        assert self.codes is not None and self.scales is not None and self.layout is not None
        return QTensor(
            codes=self.codes,
            scales=self.scales,
            outer_scale=self.outer_scale,
            outer=self.outer,
            layout=self.layout,
            groups=self.groups,
        )

    @property
    def operand(self) -> Operand:
        assert self.values is not None
        return Operand(self.values, self.outer_scale)

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        like: Tensor,
        outputs: Outputs,
        groups: Groups | None,
        shared: Sequence[int] | None = None,
    ) -> Self:
        """Buffers for a kernel to fill. Each row has an outer scale, unless `shared` gives the shape of fewer."""
        *rows, width = shape
        codes = scales = values = None
        if outputs.layout:
            plain = (*rows, width // nvfp4.BLOCK)
            codes = like.new_empty(*rows, width // 2, dtype=torch.uint8)
            scales = codes.new_empty(plain if outputs.layout == "plain" else blocked_shape(plain, groups))
        if outputs.operand:
            values = like.new_empty(*shape, dtype=outputs.operand)
        outer = "row" if shared is None else "group" if shared else "tensor"
        outer_scale = like.new_empty(rows if shared is None else shared, dtype=torch.float32)
        return cls(codes, scales, outer_scale, values, outer, outputs.layout, groups)

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, outer_scale: Tensor, outputs: Outputs, groups: Groups | None) -> Self:
        """A twin's result, from codes and plain scales [..., N, ·] and an outer scale per row."""
        values = None
        if outputs.operand:
            values = decode_operand(codes.flatten(0, -2), scales.flatten(0, -2), outputs.operand)
            values = values.unflatten(0, codes.shape[:-1])
        if outputs.layout is None:
            return cls(None, None, outer_scale, values, "row", None, groups)
        scales = scales if outputs.layout == "plain" else to_blocked(scales, groups)
        return cls(codes, scales, outer_scale, values, "row", outputs.layout, groups)

    def with_outer(self, outer_scale: Tensor) -> Self:
        """With the outer scale of the tensor [], or those of the groups, in place of the rows'."""
        return replace(self, outer_scale=outer_scale, outer="group" if outer_scale.ndim else "tensor")
