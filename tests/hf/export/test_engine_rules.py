"""What vLLM's and SGLang's loaders ask of an export's config. scripts/check_engines.py runs the loaders themselves."""

import json
import re
from fnmatch import fnmatchcase

import pytest

import moedist
from tests.hf.export.test_export import COMPRESSED, converted
from tests.hf.models import tiny, tokens, transformers
from tests.hf.test_checkpoints import stored

patterns, names = (
    pytest.importorskip(f"moedist.hf.{module}") for module in ("export.module_patterns", "checkpoint.names")
)
SERVED = ["qwen3_moe", "qwen3_next", "mixtral", "deepseek_v3", "granitemoe"]
FUSED = {"q_proj": "qkv_proj", "q_a_proj": "fused_qkv_a_proj_with_mqa", "gate_proj": "gate_up_proj"}
KINDS = ("gate_proj", "up_proj", "down_proj")


def exported(folder, family, format, recipe="nvfp4", last=None, calibrated=False):
    model = converted(family, recipe, last)
    with moedist.hf.calibrate(model) as calibration:
        if calibrated:
            model(tokens(), use_cache=False)
    moedist.hf.save_pretrained(model, folder, format, calibration=calibration or None)
    return json.loads((folder / "config.json").read_text()), stored(folder)


def modules_of_an_engine(tensors):
    """Map the names that an engine may give its linear and expert layers to whether the files hold them quantized."""
    found = {"lm_head": False}  # it is a layer also when it is tied, and so has no tensor
    for name in (name for name, value in tensors.items() if value.ndim > 1):
        owner, _, kind = (module := name.rpartition(".")[0]).rpartition(".")
        if experts := re.fullmatch(r"(.*\.experts)\.\d+\.\w+", module):
            found[experts[1]] = f"{module}.weight_scale" in tensors
        elif "experts" not in kind:
            found |= dict.fromkeys([module, f"{owner}.{FUSED.get(kind, kind)}".lstrip(".")], False)
    # SGLang's Mixtral has no `model.`, and vLLM wraps the text model of one that also sees.
    return {f"{start}{name.removeprefix('model.')}" if "layers" in name else name: quantized
            for name, quantized in found.items() for start in ("model.", "", "language_model.model.")}  # fmt: skip


def matches(name, regexes):
    return any(re.match(each.removeprefix("re:"), name) for each in regexes)


@pytest.mark.parametrize("last", [None, "bf16"])
@pytest.mark.parametrize("family", SERVED)
def test_compressed_tensors_targets_or_ignores_each_layer_under_an_engine_s_names(family, last, tmp_path):
    config, tensors = exported(tmp_path, family, COMPRESSED, last=last)
    (group,), ignore = config["quantization_config"]["config_groups"].values(), config["quantization_config"]["ignore"]
    modules = modules_of_an_engine(tensors)
    for module, quantized in modules.items():
        for name in [f"{module}.0.{kind}" for kind in KINDS] if module.endswith(".experts") else [module]:
            assert (matches(name, group["targets"]), matches(name, ignore)) == (quantized, not quantized), name
    assert any(modules.values())


@pytest.mark.parametrize("last", [None, "bf16"])
@pytest.mark.parametrize("family", SERVED)
def test_modelopt_excludes_each_unquantized_layer_under_an_engine_s_names(family, last, tmp_path):
    config, tensors = exported(tmp_path, family, "modelopt", last=last)
    excluded, modules = config["quantization_config"]["ignore"], modules_of_an_engine(tensors)
    for name, quantized in modules.items():  # vLLM also takes a pattern as a part of a name
        assert any(fnmatchcase(name, each) or each in name for each in excluded) != quantized, name
    # Unless a pattern has this word, SGLang loads shared experts into the quantized stack of the routed ones.
    assert any("shared_expert" in each for each in excluded) == any("shared_expert" in name for name in tensors)


def test_patterns_tell_apart_lists_of_layers_that_end_alike():
    own = [names.Linears(f"model.decoder.layers.{number}.mlp.experts") for number in (1, 12)]
    quantized = [f"{each.prefix}.0.up_proj" for each in own]
    others = ["mtp.layers.1.mlp.experts.0.up_proj", "model.encoder.layers.1.mlp.experts.0.up_proj"]
    others += [f"model.decoder.layers.{number}.mlp.experts.0.up_proj" for number in (2, 11, 112)]
    others += ["model.decoder.layers.1.mlp.shared_experts.up_proj", "model.decoder.layers.1.mlp.gate", "model.mlp.fc"]
    regex, wildcards = (
        patterns.regex_for(own, quantized + others),
        patterns.wildcards_for_others(own, quantized + others),
    )
    for name in quantized + others:
        assert bool(re.match(regex, name)) == (name in quantized) != any(fnmatchcase(name, w) for w in wildcards), name


@pytest.mark.parametrize(("calibrated", "label"), [(False, "W4A16_NVFP4"), (True, "NVFP4")])
def test_modelopt_s_label_promises_input_scales_only_if_every_layer_has_one(calibrated, label, tmp_path):
    config, tensors = exported(tmp_path, "qwen3_moe", "modelopt", calibrated=calibrated)
    beside = json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]
    for settings in (config["quantization_config"], beside):
        assert (settings["quant_algo"], settings["group_size"], settings["kv_cache_quant_algo"]) == (label, 16, None)
    layers = [name.removesuffix("weight_scale") for name in tensors if name.endswith("weight_scale")]
    assert {f"{layer}input_scale" in tensors for layer in layers} == {calibrated}
    assert beside["exclude_modules"] == config["quantization_config"]["ignore"]


@pytest.mark.filterwarnings("ignore:serve this export")
@pytest.mark.parametrize(
    ("recipe", "calibrated", "weights", "inputs"),
    [
        ("nvfp4", False, (4, "tensor_group", 16, False), None),
        ("nvfp4", True, (4, "tensor_group", 16, False), (4, "tensor_group", 16, "local")),
        ("mxfp4", False, (4, "group", 32, False), None),
        ("fp8", False, (8, "channel", None, False), (8, "token", None, True)),
    ],
)
def test_compressed_tensors_scheme_is_one_that_engines_have_experts_for(recipe, calibrated, weights, inputs, tmp_path):
    config, tensors = exported(tmp_path, "qwen3_moe", COMPRESSED, recipe, calibrated=calibrated)
    (group,) = config["quantization_config"]["config_groups"].values()
    found = [
        each and tuple(map(each.get, ("num_bits", "strategy", "group_size", "dynamic")))
        for each in (group["weights"], group["input_activations"])
    ]
    assert found == [weights, inputs] and group["format"] == config["quantization_config"]["format"]
    assert any(name.endswith("input_global_scale") for name in tensors) == calibrated


def test_a_saved_config_names_no_code_that_the_folder_lacks(tmp_path):
    """DeepSeek's and Kimi's checkpoints come with code, and so are served with --trust-remote-code."""
    model = tiny("deepseek_v3")
    model.config.auto_map = {"AutoConfig": "configuration_deepseek.DeepseekV3Config", "AutoModel": "a/b--code.Model"}
    moedist.hf.save_pretrained(model, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(config) is type(model.config) and config.auto_map == {"AutoModel": "a/b--code.Model"}


def test_deepseek_s_config_states_the_routing_rule_that_transformers_builds_in(tmp_path):
    config, _ = exported(tmp_path, "deepseek_v3", None)
    assert (config["topk_method"], config["scoring_func"], config["moe_layer_freq"]) == ("noaux_tc", "sigmoid", 1)
