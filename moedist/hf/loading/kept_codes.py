"""`KeptCodes`: the experts of a checkpoint in NVFP4 or MXFP4, read as codes and never decoded.

transformers' converters take values, not codes. So a source's conversion runs once on the numbers 0, 1, 2 and so on in
place of its tensors, which shows the stored row that each row of the result is.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moedist.hf.checkpoint.weights import Fp4Weight
from moedist.hf.loading.sources import Piece, Source
from moedist.quant.formats.arithmetic import E4M3_NAN
from moedist.w4a16.packing import Fields, InexactError, from_mxfp4


class Rows(NamedTuple):
    """A matrix's rows `target` are the rows `stored` of the source's piece of this number."""

    piece: int
    stored: Tensor
    target: Tensor


class KeptCodes:
    """One matrix of a source's experts. `view` turns an expert's part of the parameter into the frozen [N, K]."""

    def __init__(self, source: Source, target: str, view: Callable[[Tensor], Tensor], device: torch.device):
        self._source, self._target, self._view, self._device = source, target, view, device
        self._origins: dict[int, list[Rows]] = {}

    def is_in_fp4(self, expert: int) -> bool:
        """Tell whether any part of this expert's matrix has 4-bit codes. Bare bytes are codes for a converter."""
        weights = self._source.weights_of(self._target, expert)
        decoded = not weights[0].format and weights[0].files.dtype(weights[0].parts.codes) == "U8"
        return decoded or any(isinstance(each, Fp4Weight) for each in weights)

    def read(self, expert: int, allow_rounding: bool) -> Fields:
        """Read this expert's matrix as a stack of one, or raise `InexactError` if its codes cannot be kept."""
        weights = self._source.weights_of(self._target, expert)
        if not any(weight.format for weight in weights):
            raise InexactError("only one of transformers' converters can read its codes, and that decodes them")
        if len(formats := {weight.format or "unquantized" for weight in weights}) > 1:
            raise InexactError(f"the parts of one matrix are {' and '.join(sorted(formats))}")
        pieces, origins = self._source.pieces(expert), self._origins_of(expert)
        order = torch.cat([rows.target for rows in origins]).argsort()
        parts = [self._rows(pieces[rows.piece], rows.stored) for rows in origins]
        codes, scales, *outer = (torch.cat(field)[order][None] for field in zip(*parts, strict=True))
        if not outer:
            return from_mxfp4(codes, scales, allow_rounding)
        if scales.max() >= E4M3_NAN:
            raise InexactError("it has negative block scales")
        per_row = outer[0][..., 0]
        halves = per_row[:, [0, -1]]
        first = torch.arange(len(order), device=self._device) < len(order) / 2
        if not torch.equal(per_row, torch.where(first, halves[:, :1], halves[:, 1:])):
            raise InexactError("its rows alternate between two outer scales, and its activation takes them so")
        return Fields(codes, scales, halves)

    def _rows(self, piece: Piece, rows: Tensor) -> list[Tensor]:
        """Read the codes, the block scales and any outer scale of these rows of a piece."""
        assert isinstance(piece.weight, Fp4Weight)
        codes, *scales = piece.weight.packed(piece.rows, self._device)
        fields = [codes, *(each.expand(*codes.shape[:-1], -1) for each in scales if each is not None)]
        return [field.flatten(0, -2)[rows] for field in fields]

    def _origins_of(self, expert: int) -> list[Rows]:
        index = 0 if self._source.piecewise else expert
        if index not in self._origins:
            shapes = [piece.weight.meta()[piece.rows or ...].shape for piece in self._source.pieces(expert)]
            ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
            dtype = torch.int32 if ends[-1] < 2**31 else torch.int64
            spans = iter(zip(ends, ends[1:], shapes, strict=False))

            def numbers(*_: object) -> Tensor:
                start, end, shape = next(spans)
                return torch.arange(start, end, dtype=dtype, device=self._device).view(shape)

            stack = self._source.convert(numbers, expert if self._source.piecewise else None)[self._target]
            self._origins = {at: _origins(self._view(matrix), ends, shapes) for at, matrix in enumerate(stack)}
        return self._origins[index]


def _origins(numbered: Tensor, ends: list[int], shapes: list[torch.Size]) -> list[Rows]:
    """Find the rows of a converted matrix, whose values are their positions among all pieces' values."""
    columns, firsts, found = numbered.shape[1], numbered[:, 0], []
    whole = not numbered.is_floating_point() and bool((numbered.diff() == 1).all())
    for piece, (start, end, shape) in enumerate(zip(ends, ends[1:], shapes, strict=False)):
        (target,) = ((firsts >= start) & (firsts < end)).nonzero(as_tuple=True)
        if len(target):
            offsets = firsts[target] - start
            whole = whole and shape[-1] == columns and not (offsets % columns).any()
            found.append(Rows(piece, offsets // columns, target))
    if not whole or sum(len(rows.target) for rows in found) != len(numbered):
        raise InexactError("transformers' conversion does not keep its rows whole")
    return found
