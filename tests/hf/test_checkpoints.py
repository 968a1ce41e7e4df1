import json
import os
import re

import pytest
import torch

import moedist
from moedist import Recipe
from moedist.experts import passes
from moedist.quant import quantize
from tests.hf.models import E, each_family, experts_of, step, tiny, tokens, transformers
from tests.hf.stored import assert_same, rewrite, set_quantization, stored
from tests.sides import BEST_DEVICE, error, same_bytes

each_format = pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
EXPERT = "model.layers.1.block_sparse_moe.experts.2"


def trained(family="mixtral", *args, **options):
    model = tiny(family)
    moedist.hf.convert(model, *args, **options)
    step(model, tokens())
    torch.optim.Adam(model.parameters(), 0.01).step()
    return model.eval()


def in_fp4(model):
    """The state dict, with the experts' matrices rounded by the public quantizer."""
    state = model.state_dict()
    for owner, module in experts_of(model).items():
        for name in (f"{owner}.{name}" for name, value in module.named_parameters() if value.ndim == 3):
            turn = (lambda stack: stack.mT) if module.is_transposed else (lambda stack: stack)
            state[name] = turn(quantize(turn(state[name]), "nvfp4", outer="group").dequantize())
    return state


@each_family
def test_a_plain_save_is_transformers_own(family, tmp_path):
    model = trained(family)
    moedist.hf.save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_same(stock.state_dict(), model.state_dict())

    loaded = moedist.hf.from_pretrained(tmp_path / "theirs", device=BEST_DEVICE, attn_implementation="eager")
    assert_same(loaded.state_dict(), model.state_dict())
    assert error(loaded(tokens(), use_cache=False).logits, model(tokens(), use_cache=False).logits) < 1e-5
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # ties
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in loaded.parameters())
    moedist.hf.save_pretrained(loaded, tmp_path / "theirs")
    assert_same(stored(tmp_path / "theirs"), stored(tmp_path / "ours"))


@each_family
@each_format
def test_an_export_reads_back_as_the_quantized_weights(family, format, tmp_path):
    model = trained(family)
    moedist.hf.save_pretrained(model, tmp_path, format)
    assert_same(moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).state_dict(), in_fp4(model))
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_fp8grad", "nvfp4_nvidia", "nvfp4_w4a8"])
def test_an_export_holds_the_codes_that_the_forward_multiplied(family, name, tmp_path, monkeypatch):
    recipe = Recipe.named(name, four_over_six=name == "nvfp4_w4a8")
    model, used, forward = trained(family, recipe), [], passes.experts_forward

    def spy(backend, x, routing, weights, backward):
        used.extend(backend.quantize_weight(source.weight, True) for source in (weights.up, weights.down))
        return forward(backend, x, routing, weights, backward)

    monkeypatch.setattr(passes, "experts_forward", spy)
    model(tokens())
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    tensors, prefix = stored(tmp_path), "model.layers.0." + ("block_sparse_moe" if family == "mixtral" else "mlp")
    kinds = [("w1", "w3"), ("w2",)] if family == "mixtral" else [("gate_proj", "up_proj"), ("down_proj",)]
    for some, (operand, kept) in zip(kinds, used, strict=False):
        packed = operand if name == "nvfp4_nvidia" else kept
        for expert in range(E):
            layers = [f"{prefix}.experts.{expert}.{kind}" for kind in some]
            codes, scales = ([tensors[layer + part] for layer in layers] for part in (".weight", ".weight_scale"))
            assert same_bytes(torch.cat(codes), packed.codes[expert])
            assert same_bytes(torch.cat(scales).view(torch.uint8), packed.plain_scales()[expert])
            assert all(same_bytes(tensors[f"{layer}.weight_scale_2"], packed.outer_scale[expert]) for layer in layers)


def test_a_four_over_six_export_is_loaded_with_the_option_that_gives_its_codes(tmp_path):
    model = trained("mixtral", Recipe(name="nvfp4_w4a8", four_over_six=True))
    moedist.set_recipe(model.model.layers[1], "nvfp4_w4a8")
    moedist.hf.save_pretrained(model, tmp_path, "compressed-tensors")
    loaded = moedist.hf.from_pretrained(tmp_path, device=model.device)
    assert [layer.mlp.experts._moedist.config.recipe.four_over_six for layer in loaded.model.layers] == [True, False]
    assert not hasattr(loaded.config, "moedist_four_over_six")
    got, want = (moedist.freeze(each).eval()(tokens()).logits for each in (loaded, model))
    assert error(got, want) < 1e-3  # without the option it is 0.07


def test_interleaved_experts_with_an_unfused_activation_are_exported(tmp_path):
    model = tiny("gpt_oss")
    model.model.layers[0].mlp.experts.limit = 0.5
    assert [layer.activation for layer in moedist.hf.convert(model).values()] == ["unfused", "gpt_oss"]
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    assert_same(moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).state_dict(), in_fp4(model))


def test_compressed_tensors_decodes_the_export(tmp_path):
    library = pytest.importorskip("compressed_tensors")
    model = trained("qwen3_moe", bf16_layers=[0])
    moedist.hf.save_pretrained(model, tmp_path, "compressed-tensors")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config, tensors, want = library.QuantizationConfig.model_validate(settings), stored(tmp_path), in_fp4(model)
    (scheme,) = config.config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(config.format)
    for layer in {name.rpartition(".")[0] for name in tensors}:
        targeted = library.is_match(layer, torch.nn.Linear(1, 1), scheme.targets, config.ignore)
        assert targeted == (f"{layer}.weight_packed" in tensors) == layer.startswith("model.layers.1.mlp.experts")
    for expert in range(E):
        up, down = (want[f"model.layers.1.mlp.experts.{name}"][expert] for name in ("gate_up_proj", "down_proj"))
        for kind, ours in zip(("gate_proj", "up_proj", "down_proj"), (*up.chunk(2), down), strict=True):
            layer = f"model.layers.1.mlp.experts.{expert}.{kind}."
            parts = {name.removeprefix(layer): value for name, value in tensors.items() if name.startswith(layer)}
            assert torch.equal(compressor.decompress(parts, scheme)["weight"], ours.bfloat16().cpu())


@each_format
def test_an_export_that_transformers_has_misread_is_refused(format, tmp_path):
    if format == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    moedist.hf.save_pretrained(trained("mixtral" if format != "modelopt" else "gpt_oss"), tmp_path, format)
    with pytest.raises(ValueError, match="transformers loses the experts"):
        moedist.hf.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_an_export_goes_by_the_weights_dtype_and_not_by_an_earlier_forward(tmp_path):
    model = trained().bfloat16()
    model(tokens())
    model.float().load_state_dict(tiny().state_dict())
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    assert_same(moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).state_dict(), in_fp4(model))


def test_modelopt_s_config_excludes_all_that_is_not_quantized(tmp_path):
    model = trained("mixtral", bf16_layers=[0])
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    settings = json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]
    assert (settings["quant_algo"], settings["group_size"]) == ("W4A16_NVFP4", 16)
    excluded = "|".join(name.replace("*", ".*") for name in settings["exclude_modules"])
    for name, value in stored(tmp_path).items():
        if value.ndim == 2 and name.endswith(".weight"):
            assert bool(re.fullmatch(excluded, name.removesuffix(".weight"))) == (value.dtype != torch.uint8)
    loaded = moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).model.layers[0].mlp
    x = torch.randn(1, 5, 96, device=BEST_DEVICE)
    assert same_bytes(loaded(x), model.model.layers[0].mlp(x))  # its recipe is bf16 again


@each_format
@pytest.mark.parametrize("input_scales", [False, True])
def test_another_tool_s_checkpoint_with_an_outer_scale_for_each_layer(format, input_scales, tmp_path):
    """Attention is quantized too, and the up projections are ten times the gates."""
    model, want = tiny(device="cpu"), {}
    model.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "fp4")

    def pack(tensors):
        for layer in [name.removesuffix(".weight") for name in tensors if re.search(r"\.(w\d|q_proj)\.", name)]:
            packed = quantize(tensors.pop(f"{layer}.weight") * (10 if layer.endswith("w3") else 1), "nvfp4")
            want[f"{layer}.weight"], outer = packed.dequantize(), packed.outer_scale
            parts = {"weight": packed.codes, "weight_scale_2": outer, "input_scale": torch.tensor(0.1)}
            if format == "compressed-tensors":
                parts = {"weight_packed": packed.codes, "weight_global_scale": 1 / outer[None]}
                parts["input_global_scale"] = torch.tensor([10.0])
            parts["weight_scale"] = packed.scales.view(torch.float8_e4m3fn)
            tensors |= {
                f"{layer}.{name}": value for name, value in parts.items() if input_scales or "input" not in name
            }

    rewrite(tmp_path / "fp4", pack)
    rewrite(tmp_path / "plain", lambda tensors: tensors.update(want))
    if format == "modelopt":
        (tmp_path / "fp4" / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    else:
        set_quantization(tmp_path / "fp4", {"quant_method": format, "format": "nvfp4-pack-quantized"})
    got = moedist.hf.from_pretrained(tmp_path / "fp4").state_dict()
    for name, value in type(model).from_pretrained(tmp_path / "plain").state_dict().items():
        assert error(got[name], value) < 2e-7, name


def gpt_oss_in_mxfp4(folder):
    def pack(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            packed = quantize(tensors.pop(name).mT, "mxfp4")
            tensors |= {f"{name}_blocks": packed.codes.unflatten(-1, (-1, 16)), f"{name}_scales": packed.scales}

    tiny("gpt_oss", "cpu").bfloat16().save_pretrained(folder)
    rewrite(folder, pack)
    set_quantization(folder, {"quant_method": "mxfp4"})


def test_gpt_oss_s_mxfp4_reads_as_transformers_decodes_it(tmp_path):
    gpt_oss_in_mxfp4(tmp_path)
    decoded = transformers.Mxfp4Config(dequantize=True)
    want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoded).state_dict()
    model = moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE)
    assert_same(model.state_dict(), want)
    moedist.hf.save_pretrained(model, tmp_path)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), want)


def test_stacked_experts_a_base_model_and_options(tmp_path):
    model = tiny(device="cpu")
    model.generation_config.max_new_tokens = 7
    for original in (False, True):
        model.save_pretrained(tmp_path, save_original_format=original)
        base = moedist.hf.from_pretrained(tmp_path, model_class=transformers.AutoModel, dtype=torch.bfloat16)
        assert_same(base.state_dict(), {name: value.bfloat16() for name, value in model.model.state_dict().items()})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": None}))
    for given, wanted in (("auto", torch.float32), ("float16", torch.float16)):
        assert moedist.hf.from_pretrained(tmp_path, dtype=given).dtype == wanted
    loaded = moedist.hf.from_pretrained(tmp_path, output_router_logits=True)
    assert loaded.config.output_router_logits and loaded.generation_config.max_new_tokens == 7
    for option, message in (("device_map", "device_map is not supported"), ("colour", "colour is no option")):
        with pytest.raises(ValueError, match=message):
            moedist.hf.from_pretrained(tmp_path, **{option: "auto"})


@pytest.mark.parametrize("damage", ["missing", "shape", "truncated"])
@pytest.mark.parametrize(
    ("format", "name"),
    [
        (None, f"{EXPERT}.w3.weight"),
        (None, "model.layers.1.block_sparse_moe.gate.weight"),
        ("compressed-tensors", f"{EXPERT}.w1.weight_packed"),
        ("compressed-tensors", f"{EXPERT}.w2.weight_global_scale"),
        ("modelopt", f"{EXPERT}.w2.weight_scale"),
        ("modelopt", f"{EXPERT}.w2.weight"),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_scales"),
        ("mxfp4", "model.layers.1.mlp.experts.gate_up_proj_bias"),
    ],
)
def test_a_damaged_tensor_is_named(format, name, damage, tmp_path):
    if format == "mxfp4":
        gpt_oss_in_mxfp4(tmp_path)
    else:
        moedist.hf.convert(model := tiny())
        moedist.hf.save_pretrained(model, tmp_path, format)
    if damage == "missing":
        rewrite(tmp_path, lambda tensors: tensors.pop(name))
    elif damage == "shape":
        rewrite(tmp_path, lambda tensors: tensors.update({name: torch.cat([tensors[name]] * 2)}))
    else:
        rewrite(tmp_path, lambda _: None)
        content = (tmp_path / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        os.truncate(tmp_path / "model.safetensors", start + json.loads(content[8:start])[name]["data_offsets"][1] - 1)
    with pytest.raises(ValueError, match=re.escape(name) + " (is|in) "):
        moedist.hf.from_pretrained(tmp_path)


def test_a_missing_file_or_folder_is_named(tmp_path):
    moedist.hf.save_pretrained(trained(), tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"00002\.safetensors, which holds model\.layers\.0\..*, is missing"):
        moedist.hf.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is not a folder"):
        moedist.hf.from_pretrained(tmp_path / "absent")


def test_a_nan_scale_is_named(tmp_path):
    moedist.hf.save_pretrained(trained(), tmp_path, "modelopt")
    rewrite(tmp_path, lambda tensors: tensors[f"{EXPERT}.w1.weight_scale"].view(torch.uint8)[0].fill_(0x7F))
    with pytest.raises(ValueError, match=rf"{EXPERT}\.w1\.weight_scale in .* holds NaN"):
        moedist.hf.from_pretrained(tmp_path)


def test_an_adapter_s_folder_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        moedist.hf.save_pretrained(trained(), tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".moedist-lock"}


def test_a_failure_at_any_rename_or_in_the_weights_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    model, before, rename = trained(), contents(tmp_path), os.rename

    for allowed in range(20):
        countdown = iter(range(allowed, -100, -1))

        def failing(*args, countdown=countdown):
            if next(countdown) == 0:
                raise OSError("disk full")
            rename(*args)

        monkeypatch.setattr(os, "rename", failing)
        try:
            moedist.hf.save_pretrained(model, tmp_path, "modelopt")
            break
        except OSError:
            assert contents(tmp_path) == before
    monkeypatch.undo()
    before = contents(tmp_path)
    assert (
        allowed > 8 and "model.safetensors" not in before and {"tokenizer.json", "hf_quant_config.json"} < set(before)
    )

    model.model.layers[1].mlp.experts.down_proj.data[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=rf"{EXPERT}\.w2 holds NaN"):
        moedist.hf.save_pretrained(model, tmp_path, "compressed-tensors")
    assert contents(tmp_path) == before
    moedist.hf.save_pretrained(model, tmp_path)
    assert set(before) - set(contents(tmp_path)) == {"hf_quant_config.json"}


def test_large_experts_go_into_several_files(tmp_path, monkeypatch):
    model = trained()
    monkeypatch.setattr(moedist.hf.save, "SHARD_BYTES", 100_000)
    moedist.hf.save_pretrained(model, tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 4
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("make", "format", "message"),
    [
        (trained, "gguf", "format='gguf'"),
        (tiny, "modelopt", "needs layers with an NVFP4 recipe"),
        (lambda: trained("mixtral", "mxfp4"), "modelopt", "has the recipe 'mxfp4'"),
        (lambda: trained().model.layers, None, "must be a transformers PreTrainedModel"),
        (lambda: trained().to("meta"), None, "on the meta device"),
    ],
)
def test_a_save_that_cannot_be_right_is_refused(make, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        moedist.hf.save_pretrained(make(), tmp_path / "new", format)
    assert not contents(tmp_path)
