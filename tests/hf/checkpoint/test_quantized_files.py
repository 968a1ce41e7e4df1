"""Reading checkpoints that others have quantized."""

import json
import re
import sys

import pytest
import torch

import moedist
from moedist.experts.state import expert_layers, state_of
from tests.hf.models import tiny, transformers
from tests.hf.stored import (
    ATTENTION,
    CHANNEL_FP8,
    EXPERTS,
    FP8,
    INT4,
    MXFP4,
    NVFP4,
    STACKS,
    assert_same,
    block_fp8,
    compressed,
    fp8,
    integers,
    mxfp4,
    nvfp4,
    of_family,
    quantized,
    qwen3_vl,
    rewrite,
    set_quantization,
    with_parts,
)

BOTH = f"{EXPERTS}|{ATTENTION}"
LAYER = "model.layers.1.mlp.experts.2.down_proj"
CT_NVFP4 = nvfp4("_packed", outer="_global_scale")
MXFP8 = fp8((1, 32), reshape=lambda scale: as_e8m0(scale).view(torch.uint8), powers=True)
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED_LAYERS = {f"model.layers.{n}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for n in range(2)}
MIXED_LAYERS |= {f"model.layers.{n}.self_attn.{p}_proj": {"quant_algo": "FP8"} for n in range(2) for p in "qo"}
MIXED_MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS}
MIXED_CT = compressed("mixed-precision", (["re:.*experts.*"], NVFP4), (["Linear"], CHANNEL_FP8))
CT_INT4 = compressed("pack-quantized", (["Linear"], INT4))


def with_input_scale(encoder, name):
    return with_parts(encoder, lambda parts: parts | {f"/{name}": torch.tensor(0.1)})


def scalar_fp8(scales="_scale"):
    return fp8((0, 0), scales, torch.squeeze)


def int8(weight):
    codes, scale = torch.randint(-128, 128, weight.shape, dtype=torch.int8), torch.rand(len(weight), 1) / 1000
    return {"": codes, "_scale": scale}, codes * scale


def as_e8m0(scale):
    return scale.to(torch.float8_e8m0fnu)


FORMATS = {
    "FP8 in blocks": ({BOTH: fp8((16, 32))}, block_fp8(16, 32)),
    "FP8 in partial blocks that divide evenly": ({BOTH: fp8((64, 64))}, block_fp8(64, 64)),
    "FP8 for each tensor": ({BOTH: with_input_scale(scalar_fp8("_scale_inv"), "activation_scale")}, block_fp8()),
    "Mistral's FP8": ({BOTH: with_input_scale(scalar_fp8("/qscale_weight"), "qscale_act")}, block_fp8()),
    "MXFP8": ({BOTH: MXFP8}, {"quant_method": "mxfp8"}),
    "DeepSeek-V4's MXFP4 and FP8": (
        {EXPERTS: mxfp4("", "/scale", (torch.int8, torch.float8_e8m0fnu))}
        | {ATTENTION: fp8((32, 32), "/scale", as_e8m0, True)},
        block_fp8(32, 32),
    ),
    "ModelOpt's FP8": ({BOTH: with_input_scale(scalar_fp8(), "input_scale")}, MODELOPT | {"quant_algo": "FP8"}),
    "ModelOpt's FP8 in blocks": (
        {BOTH: fp8((32, 32), "_scale", lambda scale: scale[:, None, :, None])},
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
    ),
    "ModelOpt's NVFP4 and FP8": (
        {EXPERTS: nvfp4(), ATTENTION: with_input_scale(scalar_fp8(), "k_scale")}, MIXED_MODELOPT,
    ),
    "NVFP4 in torch's dtype": (
        {EXPERTS: with_parts(nvfp4(), lambda parts: parts | {"": parts[""].view(torch.float4_e2m1fn_x2)})}, None,
    ),
    "compressed NVFP4 and FP8": ({EXPERTS: CT_NVFP4, ATTENTION: fp8((1, 0), "_scale")}, MIXED_CT),
    "compressed FP8 in blocks": (
        {BOTH: fp8((64, 64), "_scale")},
        compressed("float-quantized", (["Linear"], CHANNEL_FP8 | {"strategy": "block", "block_structure": [64, 64]})),
    ),
    "compressed MXFP4": ({BOTH: mxfp4()}, compressed("mxfp4-pack-quantized", (["Linear"], MXFP4))),
    "compressed INT8": ({BOTH: int8}, compressed("int-quantized", (["Linear"], {"type": "int", "num_bits": 8}))),
    "packed INT8": ({BOTH: integers(8, 0)}, compressed("pack-quantized", (["Linear"], {"type": "int", "num_bits": 8}))),
    "packed INT4 without a label": ({BOTH: integers(group=16)}, None),
    "packed INT4 with zero points, reordered": (
        {BOTH: integers(zero_points=True, reordered=True)},
        compressed("pack-quantized", (["Linear"], INT4 | {"symmetric": False, "actorder": "group"})),
    ),
    "packed INT4": ({BOTH: integers()}, CT_INT4),
}  # fmt: skip


def write(kind, folder):
    if "packed" in kind:
        pytest.importorskip("compressed_tensors")
    return quantized(tiny("qwen3_moe", "cpu"), folder, *FORMATS[kind])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_loads_as_the_values_that_it_stands_for(kind, tmp_path):
    want = write(kind, tmp_path)
    model = moedist.hf.from_pretrained(tmp_path)
    assert_same(model.state_dict(), want)
    moedist.hf.save_pretrained(model, tmp_path / "saved")
    assert_same(type(model).from_pretrained(tmp_path / "saved").state_dict(), want)


@pytest.mark.parametrize("kind", ["FP8 in blocks", "FP8 for each tensor", "MXFP8"])
def test_fp8_loads_as_transformers_decodes_it(kind, tmp_path):
    pytest.importorskip("accelerate")
    write(kind, tmp_path)
    decoded = transformers.FineGrainedFP8Config(dequantize=True)
    label = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    set_quantization(tmp_path, {"weight_block_size": [1, 32]} | label | {"quant_method": "fp8"})
    want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoded, dtype="bfloat16")
    got = moedist.hf.from_pretrained(tmp_path, dtype="bfloat16").state_dict()
    assert_same(got, {name: value.bfloat16() for name, value in want.state_dict().items()})
    moedist.hf.convert(want.bfloat16())
    moedist.hf.save_pretrained(want, tmp_path / "saved")
    assert_same(moedist.hf.from_pretrained(tmp_path / "saved").state_dict(), got)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "MXFP4A16", "NVFP4A16"])
def test_what_compressed_tensors_compresses_loads_as_it_decompresses_it(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    scheme = library.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = scheme.weights.group_size and min(scheme.weights.group_size, 32)
    format = library.compressors.format.infer_module_format(torch.nn.Linear, scheme).value
    compressor, settings = library.BaseCompressor.get_value_from_registry(format), scheme.weights

    def encode(weight):
        groups = weight.unflatten(-1, (-1, settings.group_size or weight.shape[1]))
        outer = {"global_scale": torch.tensor([4096.0])} if preset.startswith("NV") else {}
        scale, zero = library.quantization.utils.calculate_qparams(groups.amin(-1), groups.amax(-1), settings, **outer)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        parts = compressor.compress(state | {f"weight_{name}": value for name, value in outer.items()}, scheme)
        values = compressor.decompress(parts, scheme)["weight"].float()
        assert (values - weight).norm() < 0.2 * weight.norm()
        return {name.removeprefix("weight"): value for name, value in parts.items()}, values

    label = compressed(format, (["Linear"], settings.model_dump(mode="json")))
    want = quantized(tiny("mixtral", "cpu"), tmp_path, {BOTH: encode}, label)
    got = moedist.hf.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize(
    ("added", "beside"),
    [
        ({}, {"quant_algo": "NVFP4"}),
        ({}, {"quant_algo": "MIXED_PRECISION"}),
        ({}, {"quantized_layers": MIXED_LAYERS | {"model.layers.0.self_attn.k_proj": {"quant_algo": "UNQUANTIZED"}}}),
        ({"moe_quant_algo": "NVFP4"}, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}),
    ],
)
def test_two_labels_each_cover_some_weights(added, beside, tmp_path):
    encoders = {EXPERTS: nvfp4(), ATTENTION: fp8((128, 128))}
    want = quantized(tiny("qwen3_moe", "cpu"), tmp_path, encoders, block_fp8(128, 128) | added)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


def test_the_shards_of_an_embedding_share_one_scale(tmp_path):
    def encode(tensors):
        shards = [name for name in tensors if ".shard_" in name]
        tensors |= {name: (tensors[name] * 256).to(FP8) for name in shards}
        tensors[shards[0].partition(".shard_")[0] + ".weight_scale"] = torch.tensor([1 / 256])

    model = of_family("qwen4_exp")
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, encode)
    set_quantization(tmp_path, block_fp8(128, 128))
    want = {n: (v * 256).to(FP8).float() / 256 if "ngram_embedding" in n else v for n, v in model.state_dict().items()}
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


def turned(encoder, parts_too):
    """For a stack of [in, out], which is quantized as [out, in]."""

    def encode(weight):
        parts, values = encoder(weight.mT.contiguous())
        return {end: part.mT if parts_too and part.ndim == 3 else part for end, part in parts.items()}, values.mT

    return encode


def two_outer_scales(encoder, interleaved=False):
    """The up rows get twice the gate rows' outer scale."""

    def encode(weight):
        parts, values = encoder(weight)
        if weight.shape[1] == 64:
            outer = list(parts)[2]
            parts[outer] = parts[outer][:, None] * torch.tensor([1, 2])
            values[:, slice(1, None, 2) if interleaved else slice(32, None)] *= 2
        return parts, values

    return encode


STACKED_NVFP4 = nvfp4("", "_weight_scale", "_weight_scale_2")


@pytest.mark.parametrize(
    ("name", "pattern", "encoder", "label"),
    [
        ("qwen3_moe", STACKS, two_outer_scales(STACKED_NVFP4), MODELOPT),
        ("qwen3_moe", STACKS, CT_NVFP4, None),
        ("qwen3_moe", STACKS, fp8((0, 0)), block_fp8()),
        ("qwen3_moe", STACKS, fp8((64, 64)), block_fp8(64, 64)),
        ("granitemoe", r"(input|output)_linear\.weight$", nvfp4(), MODELOPT),
        ("gpt_oss", STACKS, turned(STACKED_NVFP4, parts_too=True), MODELOPT),
        ("gpt_oss", STACKS, turned(two_outer_scales(STACKED_NVFP4, True), parts_too=False), MODELOPT),
        ("gpt_oss", STACKS, fp8((0, 1), "_weight_scale", lambda scale: scale[:, 0]), None),
        ("step3p7", r"\.moe\.(gate|up|down)_proj\.weight$", nvfp4(), MODELOPT),
        ("inkling", r"\.experts\.w(13|2)_weight$", two_outer_scales(nvfp4("", ".scale", ".scale2"), True), MODELOPT),
    ],
)
def test_a_quantized_stack_loads_as_the_values_that_it_stands_for(name, pattern, encoder, label, tmp_path):
    model = of_family(name) if name in ("step3p7", "inkling") else tiny(name, "cpu")
    want = quantized(model, tmp_path, {pattern: encoder}, label, save_original_format=name != "qwen3_moe")
    assert any(not torch.equal(value, want[key]) for key, value in model.state_dict().items())
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


def test_a_stack_that_one_of_transformers_converters_decodes_is_left_to_it(tmp_path):
    def respell(parts):
        return {"": parts[""], "_scale": parts["_scale"], "_amax": parts["_scale_2"] * 4} | {
            "_outer_scale_denominator": torch.tensor(4.0)
        }

    encoders = {r"\.experts\.w(13|2)_weight$": with_parts(nvfp4(), respell)}
    want = quantized(of_family("inkling2_loop"), tmp_path, encoders, None)
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


def test_a_linear_layer_for_each_expert_loads_where_transformers_expects_stacks(tmp_path):
    """gpt-oss's are also transposed and interleaved, and have biases."""
    model = tiny("gpt_oss", "cpu")
    model.save_pretrained(tmp_path)

    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, kind, bias = re.fullmatch(r"(.*)\.(\w+)_proj(_bias)?", name).groups()
            for expert, whole in enumerate(tensors.pop(name)):
                for number, role in enumerate(roles := kind.split("_")):
                    part = whole[..., number :: len(roles)].t().clone()
                    tensors[f"{prefix}.{expert}.{role}_proj.{'bias' if bias else 'weight'}"] = part

    rewrite(tmp_path, split)
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_transposed_stacks_in_fp8(tmp_path):
    def encode(weight):
        parts, values = fp8((32, 32))(weight.mT.contiguous())
        return parts, values.mT

    want = quantized(qwen3_vl(), tmp_path, {STACKS: encode}, block_fp8(32, 32))
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


def test_layers_that_a_checkpoint_leaves_unquantized_get_the_recipe_bf16(tmp_path):
    quantized(tiny("qwen3_moe", "cpu"), tmp_path, {r"layers\.1.*" + EXPERTS: fp8((32, 32))}, block_fp8(32, 32))
    layers = expert_layers(moedist.hf.from_pretrained(tmp_path, "fp8"))
    assert [state_of(layer).config.recipe.name for layer in layers] == ["bf16", "fp8"]


def test_a_cast_to_fp8_and_a_simulated_quantization_load_as_they_are(tmp_path):
    def cast(weight):
        return {"": weight.to(FP8)}, weight.to(FP8).float()

    def simulated(weight):
        return {"": weight, "_scale": torch.ones(len(weight), 1)}, weight

    for encoder, label in ((cast, None), (simulated, compressed("dense", (["Linear"], CHANNEL_FP8)))):
        want = quantized(tiny("qwen3_moe", "cpu"), tmp_path, {BOTH: encoder}, label)
        assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


def test_only_packed_integers_need_compressed_tensors(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    want = write("compressed NVFP4 and FP8", tmp_path)
    assert_same((model := moedist.hf.from_pretrained(tmp_path)).state_dict(), want)
    moedist.hf.save_pretrained(model, tmp_path / "saved", "compressed-tensors")
    quantized(tiny("qwen3_moe", "cpu"), tmp_path, *FORMATS["packed INT4"])
    with pytest.raises(ImportError, match=r"weight_packed .* install compressed-tensors"):
        moedist.hf.from_pretrained(tmp_path)


def drop(name):
    return lambda tensors: tensors.pop(name)


def put(name, value):
    return lambda tensors: tensors.update({name: value})


OUT = "model.layers.0.self_attn.o_proj"


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("FP8 in blocks", drop(f"{OUT}.weight_scale_inv"), rf"{OUT}.weight_scale_inv is missing"),
        ("FP8 in blocks", drop(f"{LAYER}.weight_scale_inv"), rf"{LAYER}.weight_scale_inv is missing"),
        ("FP8 in blocks", drop(f"{OUT}.weight"), rf"{OUT}.weight(_scale_inv)? (is|in)"),
        ("FP8 in blocks", put(f"{OUT}.weight", torch.ones(96, 32)), rf"{OUT}.weight_scale_inv in .* no weight takes"),
        ("FP8 in blocks", put(f"{OUT}.pre_quant_scale", torch.ones(32)), rf"{OUT}.pre_quant_scale in .* no weight"),
        ("FP8 in blocks", put(f"{LAYER}.input_quantizer._pre_quant_scale", torch.ones(32)), r"_quant_scale in .* no w"),
        ("FP8 in blocks", put(f"{LAYER}.weight_scale_2", torch.ones(())), rf"{LAYER}.weight_scale_2 in .* no weight"),
        ("FP8 in blocks", put(f"{LAYER}.weight_scale_inv", torch.ones(3, 1)), rf"{LAYER}.weight_scale_inv .* 16 ×"),
        ("FP8 in blocks", put(f"{LAYER}.weight_scale_inv", torch.ones(1, 1)), rf"{LAYER}.weight_scale_inv .* 16 ×"),
        ("FP8 in blocks", put(f"{OUT}.weight_scale_inv", torch.full((6, 1), torch.inf)), rf"{OUT}.* NaN or infinity"),
        ("FP8 in blocks", MODELOPT, r"weight in .* is FP8, but .* says NVFP4"),
        ("FP8 in blocks", {"quant_method": "gptq"}, r"\.weight in .* quantized as gptq; moedist reads"),
        ("FP8 in blocks", MODELOPT | {"quant_algo": "NVFP4_AWQ"}, r"\.weight in .* ModelOpt's NVFP4_AWQ"),
        ("FP8 in blocks", {"quant_method": "fp8", "weight_block_size": 16}, r"config.json are malformed"),
        ("FP8 in blocks", "fp8", r"config.json are malformed"),
        ("FP8 in blocks", MIXED_CT | {"transform_config": {"a": 1}}, "with transforms"),
        ("ModelOpt's FP8", MIXED_MODELOPT, r"experts\.0\.down_proj\.weight in .* is FP8, but the config says NVFP4"),
        ("ModelOpt's FP8", MIXED_CT, r"experts\.0\.down_proj\.weight in .* is FP8, but the config says NVFP4"),
        ("ModelOpt's NVFP4 and FP8", drop(f"{LAYER}.weight_scale_2"), rf"{LAYER}.weight_scale_2 is missing"),
        ("ModelOpt's NVFP4 and FP8", put(f"{LAYER}.weight_scale_2", -torch.ones(())), rf"{LAYER}.* is negative"),
        ("compressed MXFP4", put(f"{LAYER}.weight", torch.ones(96, 32)), rf"{LAYER}.* stand for the same weight"),
        ("packed INT4", put(f"{LAYER}.weight_shape", torch.tensor([96, 512])), rf"{LAYER}.* cannot hold"),
        ("packed INT4", compressed("pack-quantized", (["Linear"], INT4 | {"group_size": 16})), r"_scale in .* 1 × 16"),
        ("packed INT4", compressed("pack-quantized", (["Linear"], INT4 | {"symmetric": False})), "_point is missing"),
        ("packed INT4", compressed("marlin-24", (["Linear"], INT4)), r"weight_packed in .* marlin-24"),
    ],
)  # fmt: skip
def test_files_at_fault_are_refused_by_a_tensor_s_name(kind, change, message, tmp_path):
    write(kind, tmp_path)
    (rewrite if callable(change) else set_quantization)(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        moedist.hf.from_pretrained(tmp_path)
