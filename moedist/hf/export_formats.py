"""The two layouts of an NVFP4 checkpoint: its tensors' names, and its config. docs/formats.md describes them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from moedist.quant.formats import MXFP4, NVFP4, Format

QUANT_CONFIG_FILE = "hf_quant_config.json"
FOUR_OVER_SIX_KEY = "moedist_four_over_six"  # of config.json: the expert modules whose codes were chosen that way


@dataclass(frozen=True)
class ExportFormat:
    """The tensors that stand for a linear layer's `weight`.

    divides: whether decoding divides by the stored outer (global) scale, instead of multiplying by it.
    configs: from the names of the quantized layers and of the others, to config.json's `quantization_config` and the
        content of QUANT_CONFIG_FILE, if there is one.
    """

    codes: str
    scales: str
    outer: str
    divides: bool
    configs: Callable[[Sequence[str], Sequence[str]], tuple[dict[str, Any], dict[str, Any] | None]]


def _compressed_tensors(quantized: Sequence[str], others: Sequence[str]) -> tuple[dict[str, Any], None]:
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "group_size": NVFP4.block, "strategy": "tensor_group"}
    weights |= {"dynamic": False, "scale_dtype": "torch.float8_e4m3fn"}
    kinds = sorted({name.rpartition(".")[2] for name in quantized})
    group = {"targets": [rf"re:.*experts\.\d+\.({'|'.join(kinds)})$"], "weights": weights, "input_activations": None}
    layers = {match[1] for name in others if (match := re.fullmatch(r"(.*experts)\.\d+\.\w+", name))}
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": "nvfp4-pack-quantized"}},
        "ignore": [rf"re:{re.escape(layer)}\..*" for layer in sorted(layers)],
    }, None


def _modelopt(quantized: Sequence[str], others: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    excluded = sorted({re.sub(r"(experts)\.\d+\.\w+$", r"\1*", name) for name in others})
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": NVFP4.block}
    return (
        {"quant_method": "modelopt", **settings, "ignore": excluded},
        {"producer": {"name": "moedist"}, "quantization": settings | {"exclude_modules": excluded}},
    )


EXPORT_FORMATS = {
    "compressed-tensors": ExportFormat(
        "weight_packed", "weight_scale", "weight_global_scale", True, _compressed_tensors
    ),
    "modelopt": ExportFormat("weight", "weight_scale", "weight_scale_2", False, _modelopt),
}


def format_in(quantization: dict[str, Any] | None) -> tuple[Format | None, ExportFormat | None]:
    """Return the number format and the layout of a checkpoint's weights, from either of its quantization configs.

    An unquantized checkpoint has neither. gpt-oss's MXFP4 stacks have a layout of their own, so they get no
    `ExportFormat`.
    """
    if not quantization:
        return None, None
    method, algorithm = quantization.get("quant_method"), quantization.get("quant_algo")
    if method == "mxfp4":
        return MXFP4, None
    if method == "compressed-tensors":
        algorithm = "with transforms" if quantization.get("transform_config") else quantization.get("format")
        if algorithm == "nvfp4-pack-quantized":
            return NVFP4, EXPORT_FORMATS[method]
    elif algorithm in ("NVFP4", "W4A16_NVFP4"):
        return NVFP4, EXPORT_FORMATS["modelopt"]
    raise ValueError(
        f"the checkpoint is quantized as {' '.join(filter(None, (method, algorithm)))}; moedist reads NVFP4 from "
        "compressed-tensors and ModelOpt, gpt-oss's MXFP4, and unquantized weights"
    )
