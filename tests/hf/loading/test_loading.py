"""Whatever transformers loads, `from_pretrained` loads, and every stored tensor is accounted for."""

import copy
import fnmatch
import importlib
import pickle
import re
import shutil

import pytest
import torch

import moedist
from moedist.hf.checkpoint.tensor_files import Files
from tests.hf.models import E, tiny, tokens, transformers
from tests.hf.stored import (
    EXPERTS,
    STACKS,
    assert_same,
    block_fp8,
    fp8,
    integers,
    nvfp4,
    of_family,
    quantized,
    qwen3_vl,
    rewrite,
    set_config,
    stored,
)
from tests.processes import ROOT

LAYER = "model.layers.1.block_sparse_moe.experts"


@pytest.fixture
def model(tmp_path):
    model = tiny(device="cpu")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize("name", ["ernie4_5_vl_moe", "diffusion_gemma", "inkling", "step3p7"])
def test_a_sample_of_the_sweep(name):
    """These share a list of experts between two modules, tie their experts, interleave them, and join two stacks."""
    pytest.importorskip("accelerate")
    of_family(name)  # skips if this transformers lacks it
    assert importlib.import_module("sweep_families").outcome(name) == "passes: replays"


def test_the_docs_give_the_reasons_for_which_the_sweep_may_refuse():
    pytest.importorskip("accelerate")
    page = (ROOT / "docs" / "transformers.md").read_text()
    assert all(reason in page for reason in importlib.import_module("sweep_families").DOCUMENTED)


@pytest.mark.parametrize("width", [32, 48, 96])
def test_stacks_that_are_stored_transposed_load_even_if_one_is_square(width, tmp_path):
    model = qwen3_vl(width)
    model.save_pretrained(tmp_path)
    assert_same(moedist.hf.from_pretrained(tmp_path, "bf16").state_dict(), model.state_dict())
    rewrite(tmp_path, lambda tensors: tensors.update({n: v.mT for n, v in tensors.items() if re.search(STACKS, n)}))
    assert_same(moedist.hf.from_pretrained(tmp_path, "bf16").state_dict(), model.state_dict())


def test_a_conversion_that_cannot_go_expert_by_expert_is_run_whole(model, tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Concatenate, WeightConverter

    halves = WeightConverter(["experts.low", "experts.high"], "experts.down_proj", [Concatenate(dim=0)])
    usual = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda name: [copy.deepcopy(halves)] if name == "mixtral" else usual(name),
    )
    model.save_pretrained(tmp_path)
    assert stored(tmp_path)["model.layers.0.mlp.experts.low"].shape[0] == E // 2
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("copies", ["one", "equal", "different"])
def test_tied_experts_stay_tied_unless_the_files_hold_different_ones(copies, tmp_path):
    of_family("diffusion_gemma").save_pretrained(tmp_path)
    names = [f"model.{part}.layers.0.experts.down_proj" for part in ("decoder", "encoder.language_model")]
    if copies != "one":
        rewrite(tmp_path, lambda tensors: tensors.update({names[1]: tensors[names[0]] + (copies == "different")}))
    loaded = moedist.hf.from_pretrained(tmp_path)
    assert (loaded.get_parameter(names[0]) is loaded.get_parameter(names[1])) == (copies != "different")
    assert_same(loaded.state_dict(), type(loaded).from_pretrained(tmp_path).state_dict())


def test_a_new_head_is_drawn_but_a_lost_one_is_missed(model, tmp_path, caplog):
    options = {"model_class": "AutoModelForSequenceClassification", "num_labels": 3}
    classifier = moedist.hf.from_pretrained(tmp_path, **options)
    assert_same(classifier.model.state_dict(), model.model.state_dict())
    assert classifier.score.weight.shape == (3, 96) and 0.05 < classifier.score.weight.std() < 0.2
    moedist.hf.save_pretrained(classifier, tmp_path / "three")
    assert "lm_head.weight" not in stored(tmp_path / "three") and "such as lm_head.weight" in caplog.text

    with pytest.raises(ValueError, match=r"score\.weight in .* ignore_mismatched_sizes=True"):
        moedist.hf.from_pretrained(tmp_path / "three", num_labels=5)
    assert (
        len(moedist.hf.from_pretrained(tmp_path / "three", num_labels=5, ignore_mismatched_sizes=True).score.weight)
        == 5
    )
    rewrite(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing"):
        moedist.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "Qwen3_5MoeForCausalLM"])
def test_a_text_model_loads_from_a_vision_language_checkpoint(kind, tmp_path):
    of_family("qwen3_5_moe").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.randn(4, 4)}))
    want = getattr(transformers, kind).from_pretrained(tmp_path)
    got = moedist.hf.from_pretrained(tmp_path, model_class=kind, output_router_logits=True)
    assert type(got) is type(want) and got.config.output_router_logits
    assert_same(got.state_dict(), want.state_dict())
    moedist.hf.save_pretrained(got, tmp_path / "text")
    assert [name for name in stored(tmp_path / "text") if "visual" in name or "mtp" in name] == ["mtp.fc.weight"]
    assert_same(moedist.hf.from_pretrained(tmp_path / "text").state_dict(), want.state_dict())


@pytest.mark.parametrize(
    ("fields", "given"),
    [
        ({"architectures": None}, None),
        ({"architectures": ["MixTralForCausalLM"]}, None),
        ({"architectures": ["OurLanguageModel"]}, None),
        ({"architectures": ["Qwen3MoeForCausalLM"]}, None),
        ({"model_type": "our_mixtral"}, None),
        ({"model_type": "our_mixtral", "architectures": ["OursForCausalLM"]}, "MixtralForCausalLM"),
    ],
)
def test_other_spellings_of_the_class_and_the_config(fields, given, model, tmp_path):
    set_config(tmp_path, **fields)
    loaded = moedist.hf.from_pretrained(tmp_path, model_class=given)
    assert type(loaded) is type(model)
    assert_same(loaded.state_dict(), model.state_dict())


def test_options_for_a_checkpoint_s_code_are_taken_and_a_class_that_cannot_fit_is_not(tmp_path):
    (model := qwen3_vl()).save_pretrained(tmp_path)
    loaded = moedist.hf.from_pretrained(tmp_path, config=model.config, trust_remote_code=True, code_revision="main")
    assert_same(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="model_class=Qwen3MoeForCausalLM takes no Qwen3VLMoeConfig"):
        moedist.hf.from_pretrained(tmp_path, model_class="Qwen3MoeForCausalLM")


def test_names_with_a_prefix_that_transformers_does_not_know_are_told_what_works(model, tmp_path):
    rewrite(tmp_path, lambda tensors: tensors.update({f"text.{name}": tensors.pop(name) for name in list(tensors)}))
    with pytest.raises(ValueError, match=r"If it is text\.model\.layers.* key_mapping"):
        moedist.hf.from_pretrained(tmp_path)
    assert_same(moedist.hf.from_pretrained(tmp_path, key_mapping={r"^text\.": ""}).state_dict(), model.state_dict())


@pytest.mark.parametrize("listed", ["{}", '{"a": "model.safetensors", "b": null}'])
def test_a_malformed_index_is_named(listed, model, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(f'{{"weight_map": {listed}}}')
    with pytest.raises(ValueError, match=r"index\.json has no weight_map"):
        moedist.hf.from_pretrained(tmp_path)


def test_a_base_model_gets_the_last_norm_that_transformers_would_lose(tmp_path):
    (model := of_family("deepseek_v4")).save_pretrained(tmp_path)
    loaded = moedist.hf.from_pretrained(tmp_path, model_class="AutoModel")
    assert_same(loaded.state_dict(), model.model.state_dict())


def test_a_vision_language_model_whose_class_is_spelled_otherwise(tmp_path):
    (model := qwen3_vl()).save_pretrained(tmp_path)
    set_config(tmp_path, architectures=["Qwen3VlMoEForConditionalGeneration"])
    assert type(moedist.hf.from_pretrained(tmp_path)) is type(model)


def test_pickled_weights_a_variant_a_subfolder_a_config_and_a_key_mapping(model, tmp_path):
    tensors = {name.replace("model.", "net."): value for name, value in stored(tmp_path).items()}
    model.config.save_pretrained(tmp_path / "sub")
    torch.save(tensors, tmp_path / "sub" / "pytorch_model.ema.bin")
    config = copy.deepcopy(model.config)
    config.rms_norm_eps = 0.5
    options = {"subfolder": "sub", "variant": "ema", "config": config, "key_mapping": {r"^net\.": "model."}}
    loaded = moedist.hf.from_pretrained(tmp_path, **options)
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.config.rms_norm_eps == 0.5
    (tmp_path / "sub" / "pytorch_model.ema.bin").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"ema\.bin, .* is damaged"):
        moedist.hf.from_pretrained(tmp_path, **options)


def test_from_the_hub_only_the_files_that_the_index_lists_are_fetched(model, tmp_path, monkeypatch):
    hub, snapshot = tmp_path / "hub", tmp_path / "0123abc"
    model.save_pretrained(hub, max_shard_size="200KB")
    index = hub / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"layers-0'))
    for path in hub.glob("model-0*"):
        path.rename(hub / path.name.replace("model", "layers"))
    (hub / "consolidated.safetensors").write_text("another copy")

    def download(name, allow_patterns, revision):
        assert (name, revision) == ("maker/model", snapshot.name if snapshot.exists() else "v2")
        snapshot.mkdir(exist_ok=True)
        for path in hub.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same(moedist.hf.from_pretrained("maker/model", revision="v2").state_dict(), model.state_dict())
    assert not (snapshot / "consolidated.safetensors").exists()


def rename(old, new):
    return lambda tensors: tensors.update(
        {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}
    )


def drop(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (rename(f"{LAYER}.2.", f"{LAYER}.7."), rf"{LAYER}\.7\.w1\.weight in .* only 4 experts"),
        (drop(rf"{LAYER}\.3\."), rf"{LAYER}\.3\.w1\.weight is missing"),
        (drop(rf"{LAYER}\.\d\.w3"), rf"{LAYER}\.0\.w3\.weight is missing"),
        (drop(LAYER), rf"{LAYER}\.0\.w1\.weight is missing"),
        (lambda tensors: tensors.update({f"{LAYER}.down_proj": torch.ones(E, 96, 32)}), "stand for the same weight"),
        ({"intermediate_size": 64}, r"experts\.0\.w1\.weight in .* must have \(4, 128, 96\)"),
        ({"model_type": "ours", "architectures": ["Ours"]}, "knows neither the model_type 'ours'"),
    ],
)
def test_experts_that_contradict_the_config_are_named(change, message, model, tmp_path):
    rewrite(tmp_path, change) if callable(change) else set_config(tmp_path, **change)
    with pytest.raises(ValueError, match=message):
        moedist.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_class": "Nothing"}, "model_class='Nothing' must be"),
        ({"model_class": torch.nn.Linear}, "must be a model class"),
        ({"model_class": "AutoModelForMaskedLM"}, "AutoModelForMaskedLM has no model for a MixtralConfig"),
        ({"config": {}}, "must be a transformers config"),
        ({"variant": "ema"}, r"must have one of model\.ema\.safetensors"),
    ],
)
def test_bad_options_are_refused(options, message, model, tmp_path):
    with pytest.raises(ValueError, match=message):
        moedist.hf.from_pretrained(tmp_path, **options)


def test_a_dense_tensor_that_transformers_cannot_convert_is_named(tmp_path):
    of_family("kimi_linear").save_pretrained(tmp_path)
    name = min(name for name in stored(tmp_path) if name.endswith("k_conv1d.weight"))
    rewrite(tmp_path, lambda tensors: tensors.update({name: tensors[name][..., 1:]}))
    with pytest.raises(ValueError, match=rf"{name} in .* cannot make"):
        moedist.hf.from_pretrained(tmp_path)


def with_prediction_layer(folder):
    """DeepSeek-V3's layout: one more layer than the config has, in FP8. Returns its values."""
    quantized(tiny("deepseek_v3", "cpu", num_hidden_layers=4), folder, {EXPERTS: fp8((32, 32))}, block_fp8(32, 32))
    set_config(folder, num_hidden_layers=3, num_nextn_predict_layers=1)
    return {name: value for name, value in stored(folder / "plain").items() if name.startswith("model.layers.3.")}


def announced(folder):
    return transformers.AutoConfig.from_pretrained(folder).num_nextn_predict_layers


@pytest.mark.parametrize("format", [None, "compressed-tensors"])
def test_a_prediction_layer_is_carried_through_saves_into_its_own_folder(format, tmp_path):
    want = with_prediction_layer(tmp_path)
    model = moedist.hf.from_pretrained(tmp_path)
    torch.save(model, tmp_path / "model.pt")
    copies = (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        torch.load(tmp_path / "model.pt", weights_only=False),
    )
    for each in (model, *copies, None):
        moedist.hf.save_pretrained(each or moedist.hf.from_pretrained(tmp_path), tmp_path, format)
        assert_same({name: value for name, value in stored(tmp_path).items() if "layers.3." in name}, want)
        assert announced(tmp_path) == 1


@pytest.mark.parametrize("by_config", [False, True])
def test_layers_that_the_caller_cuts_off_are_not_carried(by_config, model, tmp_path, caplog):
    fields = {"num_hidden_layers": 1}
    options = {"config": transformers.AutoConfig.from_pretrained(tmp_path, **fields)} if by_config else fields
    moedist.hf.save_pretrained(moedist.hf.from_pretrained(tmp_path, **options), tmp_path / "cut")
    assert [name for name in stored(tmp_path / "cut") if "layers.1." in name] == [] and "no place for" in caplog.text


@pytest.mark.parametrize("carried", [False, True])
def test_a_trainer_s_checkpoint_announces_a_prediction_layer_only_if_it_holds_it(carried, tmp_path, caplog):
    pytest.importorskip("accelerate")
    want = with_prediction_layer(tmp_path)
    if carried:
        model = moedist.hf.from_pretrained(tmp_path)
    else:
        set_config(tmp_path / "plain", num_hidden_layers=3, num_nextn_predict_layers=1)
        moedist.hf.convert(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))
    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=1, save_steps=1, use_cpu=True)
    rows = [{"input_ids": row, "labels": row} for row in tokens(device="cpu")]
    moedist.hf.Trainer(model, arguments, train_dataset=rows).train()
    moedist.hf.save_pretrained(model, tmp_path / "saved")
    for folder in (tmp_path / "run" / "checkpoint-1", tmp_path / "saved"):
        assert (want.keys() <= stored(folder).keys(), announced(folder)) == (carried, carried)
    assert ("no weights for multi-token prediction" in caplog.text) != carried


def peak_of(function):
    """The most bytes that torch's CPU allocator had given out at once during a call, and the call's result."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        result = function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(sizes.cumsum(0).max()), result


@pytest.mark.parametrize(
    ("pattern", "encoder"),
    [
        (EXPERTS, lambda weight: ({"": weight}, weight)),
        (EXPERTS, integers()),
        (EXPERTS, fp8((128, 128))),
        (STACKS, nvfp4()),
    ],
    ids=["plain", "int4", "fp8", "nvfp4 stacks"],
)
def test_loading_holds_less_than_one_layer_s_experts_beyond_the_result(
    pattern, encoder, tmp_path, monkeypatch, request
):
    if "int4" in request.node.name:
        pytest.importorskip("compressed_tensors")
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only this thread
    model = tiny("qwen3_moe", "cpu", num_experts=32, moe_intermediate_size=128)
    quantized(model, tmp_path, {pattern: encoder}, None, save_original_format=pattern != STACKS)
    peak, loaded = peak_of(lambda: moedist.hf.from_pretrained(tmp_path, dtype=torch.bfloat16))
    result = sum(value.nbytes for value in loaded.state_dict().values())
    layer = sum(parameter.nbytes for parameter in loaded.model.layers[0].mlp.experts.parameters())
    mapped = (tmp_path / "model.safetensors").stat().st_size  # the allocator counts the file's mapping too
    assert result <= peak - mapped < result + layer / 4


def test_a_plan_reads_no_weights(model, tmp_path, monkeypatch):
    """So a fault in the last layer is found before the first is read."""
    rewrite(tmp_path, drop(rf"{LAYER}\.3\.w2"))
    monkeypatch.setattr(Files, "read", None)
    with pytest.raises(ValueError, match="is missing"):
        moedist.hf.from_pretrained(tmp_path)
