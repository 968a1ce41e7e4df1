"""The number formats as data. Other code asks a `Format` for its properties, and never compares its name.

In every format a value is code × block scale × outer scale. The outer scale is what others call the global scale: one
float32 for a tensor, a group of rows or a row. The modules beside this one have the arithmetic, the rounding and the
layouts of block scales, and docs/formats.md has the formulas.
"""

from dataclasses import dataclass

from moedist.quant.formats.floats import E2M1_MAX, E4M3_MAX

BLOCK = 16  # the smallest block, which is what a thread holds
# code × block scale reaches 2688 or more, so e4m3 operands, which end at 448, hold an eighth of it.
E4M3_GAIN = 8.0
ROUNDINGS = ("stochastic", "nearest")


@dataclass(frozen=True)
class Format:
    """A way to store a matrix.

    code_bits: 4 for e2m1 codes, 8 for e4m3, and 16 for values that are not quantized.
    block: how many values share a scale byte. With 0 there are none, and every block scale is E4M3_GAIN.
    power_of_two_scales: whether a scale byte is e8m0, and not e4m3. That range needs no outer scale.
    outer_max: what the outer scale maps the largest magnitude to.
    four_over_six: whether a block's largest magnitude is mapped to 4 where that has less error than mapping it to 6.
    """

    name: str
    code_bits: int
    block: int = 0
    power_of_two_scales: bool = False
    outer_max: float | None = None
    four_over_six: bool = False

    @property
    def stored(self) -> "Format":
        """The format in which the codes are stored and read. Four-over-six changes only how they are chosen."""
        return NVFP4 if self.four_over_six else self

    @property
    def has_outer_scale(self) -> bool:
        return self.outer_max is not None

    @property
    def is_fp4(self) -> bool:
        """Whether the codes are e2m1. Only those are rounded stochastically, or read by FP4 tensor cores."""
        return self.code_bits == 4

    def scale_columns(self, width: int) -> int:
        return width // self.block if self.block else 0


NVFP4 = Format("nvfp4", code_bits=4, block=16, outer_max=E2M1_MAX * E4M3_MAX)
# A block scale that maps to 6 is at most 256 here, so that the one that maps to 4, 1.5 times as large, fits e4m3.
NVFP4_4OVER6 = Format("nvfp4_4over6", code_bits=4, block=16, outer_max=E2M1_MAX * 256, four_over_six=True)
MXFP4 = Format("mxfp4", code_bits=4, block=32, power_of_two_scales=True)
E4M3 = Format("e4m3", code_bits=8, outer_max=E4M3_GAIN * E4M3_MAX)
UNQUANTIZED = Format("bf16", code_bits=16)
FORMATS = {format.name: format for format in (NVFP4, NVFP4_4OVER6, MXFP4, E4M3)}  # the formats that quantizers write


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format={name!r} is not supported; use one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]
