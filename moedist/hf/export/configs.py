"""What an export's config files tell an engine."""

from dataclasses import dataclass
from typing import Any

from moedist.hf.checkpoint.names import Linears
from moedist.hf.export.module_patterns import regex_for, wildcards_for_others
from moedist.quant.formats import E4M3, MXFP4, NVFP4, Format

Json = dict[str, Any]
# By model type, what transformers builds in and engines read from the config. A config made anew lacks it.
IMPLIED_FIELDS: dict[str, Json] = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
}


@dataclass(frozen=True)
class Contents:
    """What the files hold.

    experts: the quantized expert layers, by the number format of their weights.
    modules: every module that has a matrix, quantized or not.
    input_scales: whether the NVFP4 layers have them.
    """

    experts: dict[Format, list[Linears]]
    modules: set[str]
    input_scales: bool


_FLOAT = {"type": "float", "symmetric": True, "dynamic": False}
_NVFP4 = _FLOAT | {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4.block}
_NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = _FLOAT | {"num_bits": 4, "strategy": "group", "group_size": MXFP4.block, "scale_dtype": "torch.uint8"}
_SCHEMES: dict[Format, Json] = {
    NVFP4: {"format": "nvfp4-pack-quantized", "weights": _NVFP4, "input_activations": None},
    MXFP4: {"format": "mxfp4-pack-quantized", "weights": _MXFP4, "input_activations": None},
    # Engines take a scale for each token only together with one for each row of the weights.
    E4M3: {
        "format": "float-quantized",
        "weights": _FLOAT | {"num_bits": 8, "strategy": "channel"},
        "input_activations": _FLOAT | {"num_bits": 8, "strategy": "token", "dynamic": True},
    },
}


def compressed_tensors(contents: Contents) -> tuple[Json, None]:
    """Build compressed-tensors' config. It ignores all that is no target, since SGLang wants each layer named."""
    groups, targets = [], []
    for format, linears in contents.experts.items():
        targets.append(regex_for(linears, contents.modules))
        groups.append(_SCHEMES[format] | {"targets": [f"re:{targets[-1]}"]})
        if format == NVFP4 and contents.input_scales:
            groups[-1]["input_activations"] = _NVFP4 | {"dynamic": "local"}  # block scales are found at run time
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [f"re:(?!{'|'.join(targets)}).*"],
    }, None


def modelopt(contents: Contents) -> tuple[Json, Json]:
    """Build ModelOpt's two configs. They list all other layers, since engines quantize any that is not excluded."""
    excluded = wildcards_for_others(contents.experts[NVFP4], contents.modules)
    # The label NVFP4 promises input scales.
    algorithm = "NVFP4" if contents.input_scales else "W4A16_NVFP4"
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "group_size": NVFP4.block}
    return (
        {"quant_method": "modelopt", **settings, "ignore": excluded},
        {"producer": {"name": "moedist"}, "quantization": settings | {"exclude_modules": excluded}},
    )


def gpt_oss(contents: Contents) -> tuple[Json, None]:
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": dense}, None
