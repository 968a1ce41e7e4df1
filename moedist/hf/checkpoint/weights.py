"""`Weight`: one tensor of a checkpoint as the model needs it, with a subclass for each kind of quantization."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moedist.hf.checkpoint.parts import Parts
from moedist.hf.checkpoint.tensor_files import DTYPES, Files
from moedist.quant.formats import Format, arithmetic

Device = torch.device | str
DECODED_AT_ONCE = 1 << 20  # values of 4 bits, whose decoding takes several times the memory of its result


@dataclass(frozen=True)
class Weight:
    """An unquantized tensor. `name` and `shape` are those that any weight would have if it were one."""

    files: Files
    name: str
    parts: Parts
    shape: tuple[int, ...]

    @property
    def format(self) -> str | None:
        """The format's name, as a `Scheme` has it."""
        return None

    def meta(self) -> Tensor:
        """Make a meta tensor of the shape and dtype that `read` gives."""
        dtype = torch.float32 if self.format else DTYPES.get(self.files.dtype(self.parts.codes))
        return torch.empty(self.shape, dtype=dtype, device="meta")

    def read(self, rows: slice | None = None, device: Device = "cpu") -> Tensor:
        """Read the tensor, or `rows` of a stack's first dimension. A quantized one is decoded to float32."""
        return self.files.read(self.parts.codes, rows).to(device)

    def __getitem__(self, _: Any) -> Tensor:
        """transformers reads an entry of a state dict as `entry[...]`, so it decodes each weight when it needs it."""
        return self.read()

    def _part(self, name: str | None, rows: slice | None, device: Device) -> Tensor:
        """Read a part, which a stack has for each of its matrices or once for all."""
        assert name is not None
        return self.files.read(name, rows if self.files.shape(name)[:1] == self.shape[:1] else None).to(device)

    def _finite(self, name: str | None, scales: Tensor) -> Tensor:
        if not scales.isfinite().all():
            raise ValueError(f"{name} in {self.files.folder} holds NaN or infinity; load an intact checkpoint")
        return scales


@dataclass(frozen=True)
class Fp4Weight(Weight):
    """NVFP4 or MXFP4. Blocks lie along a matrix's inputs, so it reads as [out, in] however it is stored.

    turned: whether it is stored as [in, out].
    interleaved: whether gate and up rows alternate, which matters if each has its own outer scale.
    """

    number_format: Format
    turned: bool
    interleaved: bool = False

    @property
    def format(self) -> str:
        return self.number_format.name.upper()

    def packed(self, rows: slice | None = None, device: Device = "cpu") -> tuple[Tensor, Tensor, Tensor | None]:
        """Read the codes [..., N, K/2] and the block scales, as bytes, and each row's outer scale [..., N, 1]."""
        codes, scales = (self._part(name, rows, device).view(torch.uint8) for name in self.parts[:2])
        codes = codes.flatten(len(self.shape) - 1)
        codes, scales = (codes.mT, scales.mT) if self.turned else (codes, scales)
        nan = arithmetic.E8M0_NAN if self.number_format.power_of_two_scales else arithmetic.E4M3_NAN
        if (scales & nan == nan).any():
            raise ValueError(f"{self.parts.scales} in {self.files.folder} holds NaN; load an intact checkpoint")
        if not self.number_format.has_outer_scale:
            return codes, scales, None
        name = self.parts.outer or self.parts.divisor
        outer = self._part(name, rows, device).float()
        outer = self._finite(name, outer if self.parts.outer else outer.reciprocal())
        if (outer < 0).any():
            raise ValueError(f"{name} in {self.files.folder} is negative; load an intact checkpoint")
        outer = outer.reshape(*codes.shape[:-2], -1) if outer.numel() > 1 else outer.reshape(1)
        count = self.shape[-2] // outer.shape[-1]
        return codes, scales, (outer.tile(count) if self.interleaved else outer.repeat_interleave(count, -1))[..., None]

    def read(self, rows: slice | None = None, device: Device = "cpu") -> Tensor:
        codes, scales, outer = self.packed(rows, device)
        values = torch.empty((*codes.shape[:-1], self.shape[-1]), dtype=torch.float32, device=device)
        step = max(1, DECODED_AT_ONCE // self.shape[-1])
        for target, own_codes, own_scales in zip(
            *(each.split(step, -2) for each in (values, codes, scales)), strict=True
        ):
            target.copy_(arithmetic.decode(own_codes, own_scales, self.number_format, None, 1.0))
        return values if outer is None else values.mul_(outer)


@dataclass(frozen=True)
class ScaledWeight(Weight):
    """FP8 or integer codes, with a scale for each `block` of rows and columns. The last blocks may be partial.

    bits: those of an integer code, or None for FP8.
    """

    block: tuple[int, int]
    bits: int | None

    @property
    def format(self) -> str:
        return f"INT{self.bits}" if self.bits else "FP8"

    def read(self, rows: slice | None = None, device: Device = "cpu") -> Tensor:
        values = self._unpacked(self._part(self.parts.codes, rows, device), self.shape[-2:], 1).float()
        scales = self._part(self.parts.scales, rows, device)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        grid = grid_of(self.shape[-2:], self.block)

        def for_rows(part: Tensor) -> Tensor:
            part = part.reshape(*values.shape[:-2], *grid) if part.numel() > 1 else part.reshape(1, 1)
            return part.repeat_interleave(self.block[0], -2)[..., : self.shape[-2], :]

        scales, zeros = for_rows(self._finite(self.parts.scales, scales.float())), None
        if self.parts.zero_points:
            zeros = for_rows(self._unpacked(self._part(self.parts.zero_points, rows, device), grid, 0).float())
        if zeros is None and self.parts.groups is None and self.shape[-1] % self.block[1] == 0:
            return values.unflatten(-1, (grid[1], -1)).mul_(scales[..., None]).flatten(-2)
        groups = self._groups(grid[1], device)
        return (values if zeros is None else values.sub_(zeros[..., groups])).mul_(scales[..., groups])

    def _groups(self, count: int, device: Device) -> Tensor:
        """Find the column of scales that each column of codes takes."""
        stored = None if self.parts.groups is None else self.files.read(self.parts.groups).to(device, torch.int64)
        if stored is None or (stored == -1).all():  # compressed-tensors writes −1 for the usual order
            return torch.arange(self.shape[-1], device=device) // self.block[1]
        if stored.min() < 0 or stored.max() >= count:
            raise ValueError(f"{self.parts.groups} in {self.files.folder} must hold numbers from 0 to {count - 1}")
        return stored

    def _unpacked(self, part: Tensor, shape: tuple[int, ...], dim: Any) -> Tensor:
        if part.dtype != torch.int32:
            return part
        if importlib.util.find_spec("compressed_tensors") is None:
            raise ImportError(f"{self.parts.codes} holds packed integers; install compressed-tensors to read them")
        from compressed_tensors.compressors import unpack_from_int32  # it takes seconds to import

        return unpack_from_int32(part, self.bits, torch.Size((*part.shape[:-2], *shape)), dim)


def grid_of(matrix: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(matrix[0] / block[0]), math.ceil(matrix[1] / block[1])
