"""Recipes: the number formats of the expert GEMMs, their gradients and the wire."""

from dataclasses import dataclass
from typing import Any, Self

from moedist.checks import check_choice
from moedist.text_fields import TextFields

NAMES = ("nvfp4", "bf16")
MATMULS = ("auto", "fp8", "bf16")
ROUNDINGS = ("stochastic", "nearest")


@dataclass(frozen=True, kw_only=True)
class Recipe(TextFields):
    """How an expert layer computes, for example `Recipe.named("nvfp4", matmul="bf16")`.

    name: "nvfp4" quantizes tokens, weights and gradients to NVFP4. "bf16" quantizes nothing, and runs in the
        activations' dtype.
    matmul: the tensor cores that multiply the 4-bit operands. "fp8" rounds code × block scale to e4m3, "bf16" holds
        it exactly, and "auto" takes the fastest that the device has.
    gradient_rounding: "stochastic" follows torch's generator, and is unbiased but for values that are clamped.
        "nearest" makes gradients comparable between different numbers of ranks.
    preactivation_bits: 8 keeps the pre-activation for backward in e4m3 with a scale per row, which halves it.
    """

    name: str = "nvfp4"
    matmul: str = "auto"
    gradient_rounding: str = "stochastic"
    preactivation_bits: int = 16

    def __post_init__(self) -> None:
        check_choice("recipe", self.name, NAMES)
        check_choice("matmul", self.matmul, MATMULS)
        check_choice("gradient_rounding", self.gradient_rounding, ROUNDINGS)
        check_choice("preactivation_bits", self.preactivation_bits, (16, 8))
        if not self.quantized and self.matmul == "fp8":
            raise ValueError(f"matmul='fp8' needs 4-bit operands; with recipe={self.name!r} use 'auto' or 'bf16'")
        super().__post_init__()

    @classmethod
    def named(cls, name: str, **overrides: Any) -> Self:
        """The recipe of that name, with any other field replaced."""
        return cls(name=name, **overrides)

    @property
    def quantized(self) -> bool:
        return self.name != "bf16"
