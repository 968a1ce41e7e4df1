"""Checkpoints as other tools write them. Each encoder returns a weight's stored parts and the values that they mean."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch

from moedist.quant import quantize
from tests.hf.models import transformers
from tests.sides import same_bytes

safetensors = pytest.importorskip("safetensors.torch")
FP8 = torch.float8_e4m3fn
EXPERTS, ATTENTION = r"\.experts\.\d+\.\w+\.weight$", r"\.[qo]_proj\.weight$"
STACKS = r"\.experts\.(gate_up|down)_proj$"


def stored(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in safetensors.load_file(path).items()}


def rewrite(folder, change):
    tensors = stored(folder)
    change(tensors)
    for path in folder.glob("model*"):
        path.unlink()
    safetensors.save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")


def set_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


def set_quantization(folder, quantization):
    set_config(folder, quantization_config=quantization)


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert same_bytes(got[name], want[name]), name


def quantized(model, folder, encoders, label, **options):
    """Save the model with the weights that match each pattern encoded. Returns the state that this must load as."""
    decoded = {}

    def encode(tensors):
        for pattern, encoder in encoders.items():
            for name in [name for name in tensors if re.search(pattern, name)]:
                parts, decoded[name] = encoder(tensors.pop(name))
                for end, value in parts.items():
                    tensors[name.removesuffix("weight") + end[1:] if end[:1] == "/" else name + end] = value

    for each in (folder, folder / "plain"):
        model.save_pretrained(each, **options)
    rewrite(folder, encode)
    rewrite(folder / "plain", lambda tensors: tensors.update(decoded))
    set_quantization(folder, label)
    return type(model).from_pretrained(folder / "plain").state_dict()


def spread(grid, block, shape):
    """Give each value of a matrix its block's entry of `grid`."""
    return grid[..., torch.arange(shape[-2])[:, None] // block[0], torch.arange(shape[-1]) // block[1]]


def fp8(block, scales="_scale_inv", reshape=lambda scale: scale, powers=False):
    """Scales are drawn, and differ tenfold between blocks, so that a misplaced one shows."""

    def encode(weight):
        size = [each or whole for each, whole in zip(block, weight.shape[-2:], strict=True)]
        grid = [math.ceil(whole / each) for each, whole in zip(size, weight.shape[-2:], strict=True)]
        scale = weight.abs().max() / 448 * (1 + 9 * torch.rand(*weight.shape[:-2], *grid))
        scale = scale.log2().ceil().exp2() if powers else scale
        codes = (weight / spread(scale, size, weight.shape)).to(FP8)
        return {"": codes, scales: reshape(scale)}, codes.float() * spread(scale, size, weight.shape)

    return encode


def nvfp4(codes="", scales="_scale", outer="_scale_2"):
    def encode(weight):
        packed = quantize(weight, "nvfp4", outer="group" if weight.ndim == 3 else "tensor")
        factor = 2 ** packed.outer_scale.log2().round()  # whose reciprocal is exact
        values = replace(packed, outer_scale=factor).dequantize()
        factor = 1 / factor.reshape(-1) if "global" in outer else factor
        return {codes: packed.codes, scales: packed.scales.view(FP8), outer: factor}, values

    return encode


def mxfp4(codes="_packed", scales="_scale", dtypes=(torch.uint8, torch.uint8)):
    def encode(weight):
        packed = quantize(weight, "mxfp4")
        return {codes: packed.codes.view(dtypes[0]), scales: packed.scales.view(dtypes[1])}, packed.dequantize()

    return encode


def in_words(codes, bits):
    """Pack signed integers along their rows, the first in a word's lowest bits."""
    each = 32 // bits
    codes = torch.nn.functional.pad(codes + 2 ** (bits - 1), (0, -codes.shape[-1] % each)).unflatten(-1, (-1, each))
    return (codes << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def integers(bits=4, group=32, zero_points=False, reordered=False):
    def encode(weight):
        (rows, columns), limit = weight.shape, 2 ** (bits - 1)
        codes, grid = torch.randint(-limit, limit, weight.shape), (rows, columns // (group or columns))
        scale, zero = (torch.rand(grid) + 0.1) / limit / 8, torch.randint(-2, 3, grid) * zero_points
        groups = (torch.randperm(columns) if reordered else torch.arange(columns)) // (group or columns)
        parts = {"_packed": in_words(codes, bits), "_scale": scale, "_shape": torch.tensor(weight.shape)}
        parts |= {"_zero_point": in_words(zero.T, bits).T} if zero_points else {}
        parts |= {"_g_idx": groups.int()} if reordered else {}
        return parts, (codes - zero[:, groups]) * scale[:, groups]

    return encode


def with_parts(encoder, change):
    """The same encoder, with `change` applied to its parts."""

    def encode(weight):
        parts, values = encoder(weight)
        return change(parts), values

    return encode


def compressed(format, *groups):
    """A compressed-tensors label. Each group is its targets and its weights' settings."""
    named = {f"group_{n}": {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(groups)}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": format}
    return settings | {"config_groups": named, "ignore": ["lm_head", "re:.*self_attn.*"] * (len(groups) == 1)}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
CHANNEL_FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}


def block_fp8(*block):
    return {"quant_method": "fp8", "weight_block_size": block or None}


def qwen3_vl(width=32):
    text = {"hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"vocab_size": 64, "head_dim": 32, "moe_intermediate_size": width, "num_experts": 4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text | {"num_experts_per_tok": 2}, vision_config=vision | {"deepstack_visual_indexes": [0]}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def of_family(name):
    """A model of the sweep's, for the families that `tiny` lacks."""
    from harness.families import families, tiny_model

    if name not in families():
        pytest.skip(f"this transformers has no {name}")
    return tiny_model(name)
