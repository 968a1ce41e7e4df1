"""`experts_implementation="moedist"`, wherever transformers takes it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import moedist
from moedist.experts.state import expert_layers, state_of
from tests.hf.models import FAMILIES, SIZES, step, tiny, tokens, transformers
from tests.hf.test_checkpoints import assert_same
from tests.sides import BEST_DEVICE

pytest.importorskip("moedist.hf")
Auto = transformers.AutoModelForCausalLM


def recipes(model):
    return [state_of(layer).recipe.name for layer in expert_layers(model)]


def llama(family):
    sizes = SIZES | {"num_hidden_layers": 1, "intermediate_size_mlp": 32, "head_dim": 16, "num_local_experts": 2}
    return Auto.from_config(transformers.AutoConfig.for_model(family, **sizes))


def seeded_step(model):
    torch.manual_seed(1)
    return step(model.to(BEST_DEVICE).eval(), tokens())


def loaded(family, name, folder):
    tiny(family).save_pretrained(folder)
    return Auto.from_pretrained(folder, experts_implementation=name, attn_implementation="eager")


def named_in_the_file(family, name, folder):
    tiny(family).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"experts_implementation": name}))
    return Auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)[0]


def built(family, name, _):
    model = Auto.from_config(tiny(family).config, experts_implementation=name, attn_implementation="eager")
    model.load_state_dict(tiny(family).state_dict())
    return model


def switched(family, name, _):
    (model := tiny(family)).set_experts_implementation(name)
    return model


def loaded_by_us(family, name, folder):
    tiny(family).save_pretrained(folder)
    return moedist.hf.from_pretrained(folder, experts_implementation=name, attn_implementation="eager")


@pytest.mark.parametrize("make", [loaded, named_in_the_file, built, switched, loaded_by_us])
@pytest.mark.parametrize(
    ("family", "name", "recipe"), [("gpt_oss", "moedist", "nvfp4"), ("mixtral", "moedist:fp8", "fp8")]
)
def test_the_name_gives_what_convert_does_and_a_checkpoint_without_it(make, family, name, recipe, tmp_path):
    model = make(family, name, tmp_path)
    assert recipes(model) == [recipe] * 2 and model.get_experts_implementation()[""] == name
    moedist.hf.convert(want := tiny(family), recipe)
    assert_same(seeded_step(model), seeded_step(want))
    for save in (type(model).save_pretrained, moedist.hf.save_pretrained):
        save(model, tmp_path / "saved")
        assert "moedist" not in (tmp_path / "saved" / "config.json").read_text()
        again = Auto.from_pretrained(tmp_path / "saved")
        assert not recipes(again)
        assert_same(again.state_dict(), want.state_dict())


def test_a_model_with_a_vision_tower_is_converted_once_it_is_whole(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen3VLMoeConfig(text_config=SIZES | FAMILIES["qwen3_moe"], vision_config=vision)
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, experts_implementation="moedist:mxfp4")
    assert recipes(model) == recipes(type(model)(model.config)) == ["mxfp4"] * 2
    model.save_pretrained(tmp_path)
    assert recipes(auto.from_pretrained(tmp_path, experts_implementation={"text_config": "moedist"})) == ["nvfp4"] * 2
    (model := auto.from_pretrained(tmp_path)).set_experts_implementation({"text_config": "moedist:bf16"})
    assert recipes(model) == ["bf16"] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: llama("llama"), "LlamaForCausalLM has nothing to convert"),
        (lambda: llama("llama4_text"), "Llama 4 is not supported"),
        (lambda: tiny(intermediate_size=48), "intermediate_size=48"),
    ],
)
def test_what_convert_refuses_is_refused_and_a_switch_changes_nothing(make, message, tmp_path):
    (model := make()).save_pretrained(tmp_path)
    before = model.get_experts_implementation()
    with pytest.raises(ValueError, match=message):
        model.set_experts_implementation("moedist")
    assert model.get_experts_implementation() == before and not recipes(model)
    with pytest.raises(ValueError, match=message):
        Auto.from_pretrained(tmp_path, experts_implementation="moedist")
    with pytest.raises(ValueError, match=message):
        Auto.from_config(model.config, experts_implementation="moedist")


def test_a_misread_checkpoint_is_refused(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    codes = {name: (400 * each).to(torch.float8_e4m3fn) for name, each in tensors.items() if ".experts." in name}
    save_file(tensors | codes, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="quantized codes without their scales"):
        Auto.from_pretrained(tmp_path, experts_implementation="moedist")


def test_switching_a_converted_model():
    moedist.hf.convert(model := tiny(), "fp8", bf16_layers=[0])
    for name in ("batched_mm", "moedist"):
        model.set_experts_implementation(name)
        assert recipes(model) == ["bf16", "fp8"]
    model.set_experts_implementation("moedist:mxfp4")
    assert recipes(model) == ["mxfp4"] * 2
    moedist.set_recipe(model, "bf16")
    model.set_experts_implementation(model.get_experts_implementation())  # as `generate` does in transformers 5.17
    for name, message in (("eager", "cannot take over"), ("moedist:fp4", "moedist:nvfp4")):
        with pytest.raises(ValueError, match=message):
            model.set_experts_implementation(name)
    assert recipes(model) == ["bf16"] * 2 and model.get_experts_implementation()[""] == "moedist:mxfp4"
    model.set_experts_implementation("moedist")
    assert recipes(model) == ["nvfp4"] * 2


def test_a_constructor_does_not_convert_and_the_forward_says_so():
    model = switched("mixtral", "moedist", None)
    with pytest.raises(ValueError, match=r"call moedist\.hf\.convert"):
        type(model)(model.config).to(BEST_DEVICE)(tokens())
