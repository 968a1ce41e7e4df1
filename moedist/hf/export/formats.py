"""The formats of an export: their tensors' names for each number format. docs/formats.md describes them."""

from collections.abc import Callable
from dataclasses import dataclass

from moedist.hf.export import configs
from moedist.hf.export.configs import Contents, Json
from moedist.quant.formats import E4M3, MXFP4, NVFP4, Format


@dataclass(frozen=True)
class Layout:
    """The last parts of the names of the tensors that stand for a weight.

    outer, input: the outer (global) scales of the weight and of its input, where the number format has them.
    divides: whether decoding divides by those, instead of multiplying.
    """

    codes: str
    scales: str
    outer: str | None = None
    input: str | None = None
    divides: bool = False


@dataclass(frozen=True)
class ExportFormat:
    """A kind of checkpoint.

    layouts: for each number format that it can hold.
    configs: gives config.json's `quantization_config`, and the content of ModelOpt's own file if there is one.
    stacked: whether a layer's experts are in one tensor, and not in a linear layer for each matrix.
    """

    layouts: dict[Format, Layout]
    configs: Callable[[Contents], tuple[Json, Json | None]]
    stacked: bool = False


EXPORT_FORMATS = {
    "compressed-tensors": ExportFormat(
        {
            NVFP4: Layout("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", divides=True),
            MXFP4: Layout("weight_packed", "weight_scale"),
            E4M3: Layout("weight", "weight_scale"),
        },
        configs.compressed_tensors,
    ),
    "modelopt": ExportFormat(
        {NVFP4: Layout("weight", "weight_scale", "weight_scale_2", "input_scale")}, configs.modelopt
    ),
    "gpt-oss": ExportFormat({MXFP4: Layout("blocks", "scales")}, configs.gpt_oss, stacked=True),
}
