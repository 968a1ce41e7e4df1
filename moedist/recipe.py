"""Recipes: the number formats of the expert GEMMs, their gradients and the wire."""

from dataclasses import dataclass
from typing import Any, Self

from moedist.checks import check_choice
from moedist.text_fields import TextFields

# The formats of each quantized recipe: of the forward's operands, and of the gradients.
FORMATS = {
    "nvfp4": ("nvfp4", "nvfp4"),
    "nvfp4_fp8grad": ("nvfp4", "e4m3"),
    "nvfp4_nvidia": ("nvfp4", "nvfp4"),
    "mxfp4": ("mxfp4", "mxfp4"),
}
NAMES = (*FORMATS, "bf16")
MATMULS = ("auto", "fp4", "fp8", "bf16")
ROUNDINGS = ("stochastic", "nearest")


@dataclass(frozen=True, kw_only=True)
class Recipe(TextFields):
    """How an expert layer computes, for example `Recipe.named("nvfp4", matmul="bf16")`.

    name: "nvfp4" and "mxfp4" quantize tokens, weights and gradients to that format. "nvfp4_fp8grad" has e4m3 gradients.
        "nvfp4_nvidia" is NVIDIA's published recipe. "bf16" quantizes nothing, and runs in the activations' dtype.
    matmul: the tensor cores that multiply the 4-bit operands. "fp4" reads codes and scales, "fp8" rounds code × block
        scale to e4m3, "bf16" holds it exactly, and "auto" goes by the device.
    gradient_rounding: of 4-bit gradients. "stochastic" follows torch's generator, and is unbiased but for values that
        are clamped. "nearest" makes gradients comparable between different numbers of ranks.
    preactivation_bits: 8 keeps the pre-activation for backward in e4m3 with a scale per row, which halves it.
    requantize: take the steps of matmul="fp4" with any `matmul`, so that the backward quantizes again along its sums.
    """

    name: str = "nvfp4"
    matmul: str = "auto"
    gradient_rounding: str = "stochastic"
    preactivation_bits: int = 16
    requantize: bool = False

    def __post_init__(self) -> None:
        check_choice("recipe", self.name, NAMES)
        check_choice("matmul", self.matmul, MATMULS)
        check_choice("gradient_rounding", self.gradient_rounding, ROUNDINGS)
        check_choice("preactivation_bits", self.preactivation_bits, (16, 8))
        check_choice("requantize", self.requantize, (False, True))
        if not self.quantized and self.matmul in ("fp4", "fp8"):
            raise ValueError(f"matmul={self.matmul!r} needs 4-bit operands; with recipe='bf16' use 'auto' or 'bf16'")
        if not self.quantized and self.requantize:
            raise ValueError("requantize=True needs 4-bit operands; with recipe='bf16' use False")
        super().__post_init__()

    @classmethod
    def named(cls, name: str, **overrides: Any) -> Self:
        """The recipe of that name, with any other field replaced."""
        return cls(name=name, **overrides)

    @property
    def quantized(self) -> bool:
        return self.name != "bf16"

    @property
    def weight_block_rows(self) -> int:
        """How many of a weight's rows share a block scale."""
        return 16 if self.name == "nvfp4_nvidia" else 1

    @property
    def keeps_inputs(self) -> bool:
        """Whether the backward reads the tokens and the weights themselves, and not 4-bit copies."""
        return self.name in ("bf16", "nvfp4_nvidia")
