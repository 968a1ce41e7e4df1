"""`convert` on models that transformers has loaded from quantized checkpoints."""

import copy
import re

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moedist
from moedist.quant import quantize
from tests.hf.models import tiny, transformers
from tests.hf.stored import (
    ATTENTION,
    EXPERTS,
    INT4,
    NVFP4,
    STACKS,
    assert_same,
    block_fp8,
    compressed,
    fp8,
    integers,
    nvfp4,
    quantized,
    qwen3_vl,
    rewrite,
    set_quantization,
)
from tests.sides import error


def without_outer_scale(weight):
    packed = quantize(weight, "nvfp4")
    return packed.dequantize() / packed.outer_scale


CODES = {
    "NVFP4 without its outer scale": lambda weight: without_outer_scale(weight).bfloat16().float(),
    "FP8": lambda weight: (weight * 448 / weight.abs().max()).to(torch.float8_e4m3fn).float(),
    "INT8": lambda weight: (weight * 127 / weight.abs().max()).round(),
    "INT4": lambda weight: (weight * 7 / weight.abs().amax(-1, keepdim=True)).round(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", CODES)
def test_codes_in_one_expert_are_recognized_without_any_label(kind, dtype, tmp_path):
    model = tiny(device="cpu")
    up = model.model.layers[1].mlp.experts.gate_up_proj.data[2, 32:]
    up.copy_(CODES[kind](up))
    for part in (model.to(dtype), model.model.layers[1]):
        with pytest.raises(ValueError, match=r"experts\.gate_up_proj holds quantized codes .*from_pretrained"):
            moedist.hf.convert(part)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\..*w1\.weight in .* holds quantized codes"):
        moedist.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        lambda weight: (100 * weight).bfloat16(),
        lambda weight: quantize(weight, "mxfp4").dequantize(),
        lambda weight: torch.full_like(weight, 4),
    ],
)
def test_large_or_coarse_weights_are_not_taken_for_codes(values):
    model = tiny(device="cpu")
    down = model.model.layers[0].mlp.experts.down_proj.data
    down.copy_(values(down))
    assert len(moedist.hf.convert(model)) == 2


@pytest.mark.parametrize("label", ["mixed-precision", None])
def test_experts_whose_scales_transformers_dropped_are_refused(label, tmp_path):
    encoder = fp8((0, 0), "_scale", torch.squeeze)
    if label:
        pytest.importorskip("compressed_tensors")
        encoder, label = nvfp4("_packed", outer="_global_scale"), compressed(label, (["Linear"], NVFP4))
        label["config_groups"]["group_0"]["format"] = "nvfp4-pack-quantized"
    quantized(tiny("qwen3_moe", "cpu"), tmp_path, {EXPERTS: encoder}, label)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (model, copy.deepcopy(model.model.layers)):
        with pytest.raises(ValueError, match="holds quantized codes"):
            moedist.hf.convert(each)


def test_experts_that_transformers_drew_anew_are_refused_only_if_the_checkpoint_is_quantized(tmp_path):
    moedist.hf.convert(model := tiny("granitemoe", "cpu"))
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    set_quantization(tmp_path, None)
    with pytest.raises(ValueError, match="was drawn at random"):
        moedist.hf.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert len(moedist.hf.convert(moedist.hf.from_pretrained(tmp_path), "bf16")) == 2

    dense = {name: value for name, value in model.state_dict().items() if "experts" not in name}
    model.save_pretrained(tmp_path / "dense", state_dict=dense)
    assert len(moedist.hf.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"))) == 2


def decoded_by_transformers(folder, block):
    pytest.importorskip("accelerate")
    want = quantized(tiny("qwen3_moe", "cpu"), folder, {EXPERTS: fp8(block)}, block_fp8(*block))
    decoded = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoded), want


def assert_refused_if_misread(model, want, message):
    """A later transformers may read these files correctly."""
    if all(error(value, want[name]) < 0.01 for name, value in model.state_dict().items() if "experts" in name):
        assert moedist.hf.convert(model)
        return
    model.get_decoder().layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.get_decoder().layers))
    for each in (model, model.model, torch.nn.ModuleList([tiny(device="cpu"), model])):
        with pytest.raises(ValueError, match=f"{message}.*from_pretrained"):
            moedist.hf.convert(each)


def test_scales_that_transformers_applied_to_other_values_are_recognized(tmp_path):
    """It takes two scales for 96 columns to be those of 48 each, and not of 64 and 32."""
    assert_refused_if_misread(*decoded_by_transformers(tmp_path, (64, 64)), "with the wrong scales")


def test_a_square_stack_that_transformers_left_transposed_is_recognized(tmp_path):
    (model := qwen3_vl(96)).save_pretrained(tmp_path)
    state = model.state_dict()
    rewrite(tmp_path, lambda tensors: tensors.update({n: state[n].mT for n in state if re.search(STACKS, n)}))
    assert_refused_if_misread(type(model).from_pretrained(tmp_path), state, "down_proj holds .* transposed")


def trained(weight):
    return weight.add_(torch.randn_like(weight), alpha=0.02)


CHANGES = {
    "copied": lambda weight: torch.nn.Parameter(weight.clone()),
    "doubled": lambda weight: torch.nn.Parameter(2 * weight),
    "drawn": lambda weight: torch.nn.Parameter(torch.randn_like(weight) / 10),
    "pruned": lambda weight: torch.nn.Parameter(weight[:3].clone()),
    "copied and trained": lambda weight: trained(torch.nn.Parameter(weight.clone())),
    "trained": trained,
    "drawn in place": lambda weight: weight.normal_(std=0.1),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_experts_that_the_user_changed_after_the_load_are_taken(change, tmp_path):
    model, _ = decoded_by_transformers(tmp_path, (16, 32))
    experts = model.model.layers[1].mlp.experts
    experts.gate_up_proj, experts.down_proj = map(CHANGES[change], (experts.gate_up_proj, experts.down_proj))
    experts.num_experts = len(experts.down_proj)
    assert len(moedist.hf.convert(model)) == 2


def test_int4_experts_that_transformers_has_decoded_can_be_saved(tmp_path):
    pytest.importorskip("compressed_tensors")
    label = compressed("pack-quantized", (["Linear"], INT4))
    want = quantized(tiny("qwen3_moe", "cpu"), tmp_path, {EXPERTS: integers()}, label)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    moedist.hf.convert(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=config))
    assert config.quantization_config == label  # other models may be loaded with it
    moedist.hf.save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for folder in ("ours", "theirs"):
        assert_same(type(model).from_pretrained(tmp_path / folder).state_dict(), want)


def test_a_model_whose_attention_is_still_quantized_is_told_what_works(tmp_path):
    pytest.importorskip("compressed_tensors")
    label = compressed("pack-quantized", (["Linear"], INT4)) | {"ignore": ["lm_head", "re:.*[kv]_proj"]}
    want = quantized(tiny("qwen3_moe", "cpu"), tmp_path, {f"{EXPERTS}|{ATTENTION}": integers()}, label)
    moedist.hf.convert(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    with pytest.raises(ValueError, match="dequantize=True"):
        moedist.hf.save_pretrained(model, tmp_path / "out")
    decoded = transformers.CompressedTensorsConfig(dequantize=True)
    moedist.hf.convert(model := type(model).from_pretrained(tmp_path, quantization_config=decoded))
    moedist.hf.save_pretrained(model, tmp_path / "out")
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), want)
