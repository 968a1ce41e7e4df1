"""A layer's expert weights as the codes and scales that its forward multiplies, under an export's names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from moedist.experts.state import state_of
from moedist.experts.weights import Mlp, as_stack
from moedist.hf.calibration import InputRange
from moedist.hf.conversion import ConvertedState
from moedist.hf.export_formats import Layout
from moedist.hf.names import Linears
from moedist.quant.formats import E4M3_GAIN, NVFP4, Format
from moedist.quant.outer import Outer
from moedist.quant.outputs import Outputs
from moedist.quant.rows import amax_per_group, quantize_rows
from moedist.recipe import Recipe
from moedist.w4a16.weight import FIELDS


class _Matrix(NamedTuple):
    """One expert's matrix, quantized. Its rows are in an `Mlp`'s order, and its outer scales have the shape [1]."""

    codes: Tensor
    scales: Tensor
    outer: Outer


@dataclass(frozen=True)
class LayerExport:
    """How one expert layer is written.

    linears: the names of its experts' linear layers.
    dtype: that to which the forward casts the weights, if it does.
    inputs: what its input scales come from, if it gets any.
    """

    name: str
    module: Any
    number_format: Format
    layout: Layout
    stacked: bool
    linears: Linears
    dtype: torch.dtype | None
    inputs: InputRange | None = None

    @torch.no_grad()
    def take(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Remove the layer's whole matrices from `tensors`, and return what stands for them, on the CPU."""
        state = cast(ConvertedState, state_of(self.module))
        up, down = (f"{self.name}.{parameter}" for parameter in state.names[:2])
        if state.frozen:
            stacks = [_frozen(*(tensors.pop(f"{each}.{field}") for field in FIELDS)) for each in (up, down)]
        else:
            viewed = state.storage.view(Mlp(tensors.pop(up), tensors.pop(down)))
            stacks = [self._quantized(*each) for each in zip(state.names, (viewed.up, viewed.down), strict=False)]
        written: dict[str, Tensor] = {}
        for parameter, matrices, amax in zip(state.names, stacks, self.inputs or (None, None), strict=False):
            written |= (
                self._as_stack(parameter, matrices) if self.stacked else self._as_linears(parameter, matrices, amax)
            )
        return written

    def _quantized(self, parameter: str, stack: Tensor) -> Iterator[_Matrix]:
        recipe = cast(Recipe, state_of(self.module).config.recipe)
        format, block_rows = recipe.formats.weights, recipe.weight_block_rows
        for expert, matrix in enumerate(stack.split(1)):
            values = as_stack(matrix).to(self.dtype).contiguous()
            amax = amax_per_group(values, None)
            if not amax.isfinite().item():
                where = self.linears.of(parameter, expert)[0]
                raise ValueError(f"{where} holds NaN or infinity, which an export cannot; save with format=None")
            outer = Outer.of(amax, format)
            packed = quantize_rows(values, Outputs("plain", None, format), None, outer, None, block_rows).packed
            yield _Matrix(packed.codes[0], packed.scales[0], outer)

    def _split(self, rows: Tensor, count: int) -> list[Tensor]:
        """Separate a matrix's gate and up rows, if `count` is 2."""
        if self.module.is_concatenated or state_of(self.module).storage.interleaved:
            return list(rows.chunk(count))
        return [rows[number::count] for number in range(count)]  # an unfused activation takes them as they are stored

    def _as_linears(self, parameter: str, matrices: Iterator[_Matrix], amax: float | None) -> dict[str, Tensor]:
        layout, tensors, shared = self.layout, dict[str, Tensor](), dict[str, Tensor]()
        if amax is not None and layout.input:
            shared[layout.input] = self._stored(Outer.of(torch.tensor([amax], dtype=torch.float32), NVFP4))
        for expert, matrix in enumerate(matrices):
            layers = self.linears.of(parameter, expert)
            if layout.outer:
                shared[layout.outer] = self._stored(matrix.outer)
            codes, scales = (self._split(each, len(layers)) for each in self._typed(matrix))
            for layer, *own in zip(layers, codes, scales, strict=True):
                parts = dict(zip((layout.codes, layout.scales), own, strict=True)) | shared
                tensors |= {f"{layer}.{kind}": _own_copy(value) for kind, value in parts.items()}
        return tensors

    def _as_stack(self, parameter: str, matrices: Iterator[_Matrix]) -> dict[str, Tensor]:
        """gpt-oss's layout: gate and up rows alternate, and each block's codes are a dimension of their own."""
        count = len(self.linears.of(parameter, 0))
        alternating = [
            [torch.stack(self._split(each, count), 1).flatten(0, 1).cpu() for each in self._typed(matrix)]
            for matrix in matrices
        ]
        codes, scales = map(torch.stack, zip(*alternating, strict=True))
        prefix = f"{self.name}.{parameter}_"
        return {prefix + self.layout.codes: codes.view(*scales.shape, -1), prefix + self.layout.scales: scales}

    def _typed(self, matrix: _Matrix) -> tuple[Tensor, Tensor]:
        """The codes and the scales in the files' dtypes. FP8 has no block scales; its one scale goes to each row."""
        codes, scales, outer = matrix
        if not self.number_format.is_fp4:
            return codes.view(torch.float8_e4m3fn), (cast(Tensor, outer.decode) * E4M3_GAIN).expand(len(codes), 1)
        return codes, scales if self.number_format.power_of_two_scales else scales.view(torch.float8_e4m3fn)

    def _stored(self, outer: Outer) -> Tensor:
        assert outer.encode is not None and outer.decode is not None
        return outer.encode if self.layout.divides else outer.decode[0]


def _frozen(codes: Tensor, scales: Tensor, outer_scales: Tensor) -> Iterator[_Matrix]:
    for own_codes, own_scales, decode in zip(codes, scales, outer_scales.split(1), strict=True):
        yield _Matrix(own_codes, own_scales, Outer.given("group", decode, NVFP4))


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
