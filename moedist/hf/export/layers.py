"""An expert layer as a save writes it: with its adapters merged, and as codes and scales or unquantized."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from moedist.experts.adapters import LowRank
from moedist.experts.state import state_of
from moedist.experts.weights import Mlp
from moedist.hf.checkpoint.names import Linears
from moedist.hf.export.calibration import InputRange
from moedist.hf.export.formats import Layout
from moedist.model.folding import Folded, Stack, Target, checked_survival, folded, unquantized
from moedist.model.merge_report import MergeReport
from moedist.quant.formats import E4M3_GAIN, NVFP4, Format
from moedist.quant.outer import outer_scales
from moedist.recipe import Recipe
from moedist.w4a16.coded import Coded
from moedist.w4a16.weight import Stored


@dataclass(frozen=True)
class PlainExport:
    """How an expert layer is written unquantized, if it is frozen or has adapters."""

    name: str
    module: Any
    target: Target

    @torch.no_grad()
    def take(self, tensors: dict[str, Tensor], report: MergeReport) -> dict[str, Tensor]:
        """Replace the layer's whole matrices and adapters in `tensors`, and enter any merge in `report`.

        Parameters that a model has are left in `tensors`, and codes and scales are returned. Both are on the CPU.
        """
        state = state_of(self.module)
        up, down = (f"{self.name}.{parameter}" for parameter in state.names[:2])
        stacks: list[Stack]
        if state.frozen:
            stacks = [
                Stored(
                    tensors.pop(f"{key}.tiles"), tensors.pop(f"{key}.outer_bits"), getattr(self.module, own).shape
                ).tiled
                for key, own in zip((up, down), state.names, strict=False)
            ]
        else:
            viewed = state.storage.view(Mlp(tensors.pop(up), tensors.pop(down)))
            stacks = [viewed.up, viewed.down]
        terms: list[LowRank | None] = [None, None]
        if adapters := state.adapters(self.module):
            up_a, up_b, down_a, down_b = (tensors.pop(f"{self.name}.{each}") for each in state.adapter_names)
            scale = cast(LowRank, adapters.up).scale
            terms = [LowRank(up_a, up_b, scale), LowRank(down_a, down_b, scale)]
        sums: list[Tensor] = []
        matrices = [self._checked(*each, sums) for each in zip(state.names, stacks, terms, strict=False)]
        written = self._written(tensors, stacks, matrices)
        if adapters:
            report[self.name] = checked_survival(self.name, torch.stack(sums).sum(0))
        return written

    def _checked(self, parameter: str, stack: Stack, term: LowRank | None, sums: list[Tensor]) -> Iterator[Folded]:
        for expert, matrix in enumerate(folded(stack, term, self.target)):
            self._check(parameter, expert, matrix.sums)
            sums.append(matrix.sums)
            yield matrix

    def _check(self, parameter: str, expert: int, sums: Tensor) -> None:
        checked_survival(self.name, sums)

    def _written(
        self, tensors: dict[str, Tensor], stacks: list[Stack], matrices: list[Iterator[Folded]]
    ) -> dict[str, Tensor]:
        state = state_of(self.module)
        dtype = stacks[0].dtype if isinstance(stacks[0], Tensor) else self.target.dtype
        for parameter, value in zip(
            state.names, unquantized(stacks, matrices, state.storage, dtype, "cpu"), strict=False
        ):
            tensors[f"{self.name}.{parameter}"] = value
        return {}


@dataclass(frozen=True)
class LayerExport(PlainExport):
    """How an expert layer is written quantized.

    recipe: the one that it is written for, which is its own unless the caller has named another.
    linears: the names of its experts' linear layers.
    inputs: what its input scales come from, if it gets any.
    """

    recipe: Recipe
    layout: Layout
    stacked: bool
    linears: Linears
    inputs: InputRange | None = None

    @property
    def number_format(self) -> Format:
        return self.target.format.stored

    @property
    def four_over_six(self) -> bool:
        """Whether its codes were chosen that way. A layer that is frozen without a recipe still has its last one's."""
        state = state_of(self.module)
        recipe = cast(Recipe, state.config.recipe) if state.frozen and self.target.own else self.recipe
        return recipe.four_over_six and self.number_format == NVFP4

    def _check(self, parameter: str, expert: int, sums: Tensor) -> None:
        finite = sums.isfinite().tolist()
        if finite[1] and not all(finite):  # the adapters are not the cause
            where = self.linears.of(parameter, expert)[0]
            raise ValueError(f"{where} holds NaN or infinity, which an export cannot; save with format=None")
        super()._check(parameter, expert, sums)

    def _written(
        self, tensors: dict[str, Tensor], stacks: list[Stack], matrices: list[Iterator[Folded]]
    ) -> dict[str, Tensor]:
        written: dict[str, Tensor] = {}
        for parameter, own, amax in zip(
            state_of(self.module).names, matrices, self.inputs or (None, None), strict=False
        ):
            coded = (cast(Coded, each.coded) for each in own)
            coded = (each if each.format == self.number_format else each.as_mxfp4() for each in coded)
            written |= self._as_stack(parameter, coded) if self.stacked else self._as_linears(parameter, coded, amax)
        return written

    def _split(self, rows: Tensor, count: int) -> list[Tensor]:
        """Separate a matrix's gate and up rows, if `count` is 2."""
        if self.module.is_concatenated or state_of(self.module).storage.interleaved:
            return list(rows.chunk(count))
        return [rows[number::count] for number in range(count)]  # an unfused activation takes them as they are stored

    def _as_linears(self, parameter: str, matrices: Iterator[Coded], amax: float | None) -> dict[str, Tensor]:
        layout, tensors, shared = self.layout, dict[str, Tensor](), dict[str, Tensor]()
        if amax is not None and layout.input:
            shared[layout.input] = self._stored(*outer_scales(torch.tensor([amax], dtype=torch.float32), NVFP4))
        for expert, matrix in enumerate(matrices):
            layers = self.linears.of(parameter, expert)
            codes, scales = (self._split(each, len(layers)) for each in self._typed(matrix))
            halves = torch.arange(len(matrix.decode)).repeat_interleave(len(matrix.codes) // len(matrix.decode))
            for layer, half, *own in zip(layers, self._split(halves, len(layers)), codes, scales, strict=True):
                parts = dict(zip((layout.codes, layout.scales), own, strict=True)) | shared
                if layout.outer:
                    parts[layout.outer] = self._outer(layer, matrix, half.unique().tolist())
                tensors |= {f"{layer}.{kind}": _own_copy(value) for kind, value in parts.items()}
        return tensors

    def _outer(self, layer: str, matrix: Coded, halves: list[int]) -> Tensor:
        """Return the outer scale of a linear layer whose rows lie in these halves of the matrix."""
        if len(halves) > 1:
            raise ValueError(f"{layer} has two outer scales, and an export holds one; use recipe='fp8' or 'bf16'")
        return self._stored(matrix.encode[halves], matrix.decode[halves])

    def _as_stack(self, parameter: str, matrices: Iterator[Coded]) -> dict[str, Tensor]:
        """Write gpt-oss's layout: gate and up rows alternate, and each block's codes are a dimension of their own."""
        count = len(self.linears.of(parameter, 0))
        alternating = [
            [torch.stack(self._split(each, count), 1).flatten(0, 1).cpu() for each in self._typed(matrix)]
            for matrix in matrices
        ]
        codes, scales = map(torch.stack, zip(*alternating, strict=True))
        prefix = f"{self.name}.{parameter}_"
        return {prefix + self.layout.codes: codes.view(*scales.shape, -1), prefix + self.layout.scales: scales}

    def _typed(self, matrix: Coded) -> tuple[Tensor, Tensor]:
        """Return the codes and scales in the files' dtypes. In FP8 each row gets its outer scale as its scale."""
        codes, scales = matrix.codes, matrix.scales
        if not self.number_format.is_fp4:
            return codes.view(torch.float8_e4m3fn), matrix.row_scales() * E4M3_GAIN
        return codes, scales if self.number_format.power_of_two_scales else scales.view(torch.float8_e4m3fn)

    def _stored(self, encode: Tensor, decode: Tensor) -> Tensor:
        return encode if self.layout.divides else decode[0]


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
