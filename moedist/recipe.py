"""Recipes: the number formats of the expert GEMMs, their gradients and the wire."""

from dataclasses import dataclass, replace
from typing import Any, Self

from moedist.quant.formats import E4M3, MXFP4, NVFP4, NVFP4_4OVER6, ROUNDINGS, UNQUANTIZED, Format
from moedist.runtime.checks import check_choice
from moedist.runtime.text_fields import TextFields


@dataclass(frozen=True)
class RecipeFormats:
    """One row of RECIPES: the format of each kind of GEMM operand. Tokens and gradients travel in theirs.

    hidden: the format of the activation's output.
    weight_block_rows: how many of a weight's rows share a block scale.
    scales_per_expert: all of an expert's tokens share one outer scale, as in NVIDIA's recipe. Tokens then travel and
        are saved in bf16, and each GEMM's operands are quantized from the original values.
    """

    weights: Format
    tokens: Format
    hidden: Format
    gradients: Format
    weight_block_rows: int = 1
    scales_per_expert: bool = False

    def __post_init__(self) -> None:
        every = {self.weights, self.tokens, self.hidden, self.gradients}
        if UNQUANTIZED in every and len(every) > 1:
            raise ValueError("a recipe cannot mix UNQUANTIZED with other formats; use E4M3 for the wider operands")
        if self.scales_per_expert and every != {self.shared_fp4}:
            raise ValueError("scales_per_expert=True needs one 4-bit format for all operands")
        if self.weight_block_rows != 1 and not (
            self.scales_per_expert and self.weights.block == self.weight_block_rows
        ):
            raise ValueError("weight_block_rows must be 1, or with scales_per_expert=True, the length of a block")

    @property
    def shared_fp4(self) -> Format | None:
        """The 4-bit format of all of the forward's operands, if they have just one. FP4 tensor cores need that."""
        return self.weights.stored if self.weights.is_fp4 and self.weights == self.tokens == self.hidden else None

    @property
    def takes_four_over_six(self) -> bool:
        """Whether the forward has an NVFP4 operand, in any recipe but NVIDIA's, which is fixed by its paper."""
        return NVFP4 in (self.weights, self.tokens, self.hidden) and not self.scales_per_expert

    def with_four_over_six(self) -> Self:
        """The same row, with four-over-six for the forward's NVFP4 operands."""
        forward = self.weights, self.tokens, self.hidden
        weights, tokens, hidden = (NVFP4_4OVER6 if each == NVFP4 else each for each in forward)
        return replace(self, weights=weights, tokens=tokens, hidden=hidden)


# A new recipe is a row here, and a file of its name in configs/recipe/ for the trainer.
RECIPES = {
    "nvfp4": RecipeFormats(weights=NVFP4, tokens=NVFP4, hidden=NVFP4, gradients=NVFP4),
    "nvfp4_fp8grad": RecipeFormats(weights=NVFP4, tokens=NVFP4, hidden=NVFP4, gradients=E4M3),
    "nvfp4_nvidia": RecipeFormats(NVFP4, NVFP4, NVFP4, NVFP4, weight_block_rows=16, scales_per_expert=True),
    "mxfp4": RecipeFormats(weights=MXFP4, tokens=MXFP4, hidden=MXFP4, gradients=MXFP4),
    "bf16": RecipeFormats(UNQUANTIZED, UNQUANTIZED, UNQUANTIZED, UNQUANTIZED),
    "nvfp4_w4a8": RecipeFormats(weights=NVFP4, tokens=E4M3, hidden=E4M3, gradients=E4M3),
    "mxfp4_w4a8": RecipeFormats(weights=MXFP4, tokens=E4M3, hidden=E4M3, gradients=E4M3),
    "fp8": RecipeFormats(weights=E4M3, tokens=E4M3, hidden=E4M3, gradients=E4M3),
}
NAMES = tuple(RECIPES)
_FOUR_OVER_SIX = {name: row.with_four_over_six() for name, row in RECIPES.items() if row.takes_four_over_six}
# The names of each quantized recipe's forward and gradient formats. The released scripts/finetune_hf.py imports it.
FORMATS = {name: (row.weights.name, row.gradients.name) for name, row in RECIPES.items() if row.weights != UNQUANTIZED}
MATMULS = ("auto", "fp4", "fp8", "bf16")


@dataclass(frozen=True, kw_only=True)
class Recipe(TextFields):
    """How an expert layer computes, for example `Recipe.named("nvfp4", matmul="bf16")`.

    name: "nvfp4" and "mxfp4" quantize tokens, weights and gradients to that format. "nvfp4_fp8grad" has e4m3 gradients.
        "nvfp4_w4a8" and "mxfp4_w4a8" have 4-bit weights and e4m3 for the rest, and "fp8" has e4m3 for all.
        "nvfp4_nvidia" is NVIDIA's published recipe. "bf16" quantizes nothing, and runs in the activations' dtype.
    matmul: the tensor cores that multiply quantized operands. "fp4" reads codes and scales, "fp8" rounds code × block
        scale to e4m3, "bf16" holds it exactly, and "auto" goes by the device.
    gradient_rounding: of 4-bit gradients. "stochastic" follows torch's generator, and is unbiased but for values that
        are clamped. "nearest" makes gradients comparable between different numbers of ranks.
    preactivation_bits: 8 keeps the pre-activation for backward in e4m3 with a scale per row, which halves it.
    requantize: take the steps of matmul="fp4" with any `matmul`, so that the backward quantizes again along its sums.
    four_over_six: give each NVFP4 block of the weights and the forward's activations the better of the scales that map
        its largest magnitude to 6 or to 4.
    """

    name: str = "nvfp4"
    matmul: str = "auto"
    gradient_rounding: str = "stochastic"
    preactivation_bits: int = 16
    requantize: bool = False
    four_over_six: bool = False

    def __post_init__(self) -> None:
        check_choice("recipe", self.name, RECIPES)
        check_choice("matmul", self.matmul, MATMULS)
        check_choice("gradient_rounding", self.gradient_rounding, ROUNDINGS)
        check_choice("preactivation_bits", self.preactivation_bits, (16, 8))
        check_choice("requantize", self.requantize, (False, True))
        check_choice("four_over_six", self.four_over_six, (False, True))
        if self.four_over_six and self.name not in _FOUR_OVER_SIX:
            names = ", ".join(map(repr, _FOUR_OVER_SIX))
            raise ValueError(f"four_over_six=True is for the recipes {names}; with recipe={self.name!r} use False")
        if not self.quantized and self.matmul in ("fp4", "fp8"):
            raise ValueError(
                f"matmul={self.matmul!r} needs quantized operands; with recipe={self.name!r} use 'auto' or 'bf16'"
            )
        if not self.formats.shared_fp4 and (self.matmul == "fp4" or self.requantize):
            option, instead = ("requantize=True", "False") if self.requantize else ("matmul='fp4'", "'auto'")
            raise ValueError(f"{option} needs 4-bit operands of one format; with recipe={self.name!r} use {instead}")
        super().__post_init__()

    @classmethod
    def named(cls, name: str, **overrides: Any) -> Self:
        """The recipe of that name, with any other field replaced."""
        return cls(name=name, **overrides)

    @property
    def formats(self) -> RecipeFormats:
        return _FOUR_OVER_SIX[self.name] if self.four_over_six else RECIPES[self.name]

    @property
    def quantized(self) -> bool:
        return self.formats.weights != UNQUANTIZED

    @property
    def weight_block_rows(self) -> int:
        return self.formats.weight_block_rows

    @property
    def keeps_inputs(self) -> bool:
        """Whether the backward reads the tokens and the weights themselves, and not quantized copies."""
        return not self.quantized or self.formats.scales_per_expert

    def renamed(self, name: str) -> Self:
        """The recipe of another name, with those of this one's options that apply to it."""
        other = self.named(name, preactivation_bits=self.preactivation_bits)
        if not other.quantized:
            return other
        changes: dict[str, Any] = {"four_over_six": self.four_over_six and other.formats.takes_four_over_six}
        if not other.formats.shared_fp4:
            changes |= {"requantize": False, "matmul": "auto" if self.matmul == "fp4" else self.matmul}
        return replace(self, name=name, **changes)
