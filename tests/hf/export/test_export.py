"""MXFP4, FP8, mixed, frozen and sharded exports. test_checkpoints.py has the codes of NVFP4 ones."""

import copy
import json
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import moedist
from moedist import Recipe
from moedist.experts import passes
from tests.hf.models import E, H, I, experts_of, tiny, tokens, transformers
from tests.hf.stored import of_family
from tests.hf.test_checkpoints import assert_same, in_fp4, rewrite, stored
from tests.hf.test_scripts import folder  # noqa: F401
from tests.ranks import on_ranks, printed_by
from tests.sides import BEST_DEVICE, error, same_bytes
from tests.test_examples import blocks_of, run

pytestmark = pytest.mark.filterwarnings("ignore:serve this export with vLLM", "ignore:only moedist.hf.from_pretrained")
COMPRESSED = "compressed-tensors"


def converted(family, recipe, last=None, **settings):
    moedist.hf.convert(model := tiny(family, **settings), recipe)
    if last:
        moedist.set_recipe(list(experts_of(model).values())[-1], last)
    return model.eval()


def multiplied(model, monkeypatch):
    """The state dict, with the values that a forward multiplies in place of the experts' matrices."""
    used, forward, state = [], passes.experts_forward, model.state_dict()

    def spy(backend, x, routing, weights, backward):
        used.extend(backend.quantize_weight(source.weight, True)[1] for source in (weights.up, weights.down))
        return forward(backend, x, routing, weights, backward)

    with monkeypatch.context() as patch:
        patch.setattr(passes, "experts_forward", spy)
        model(tokens(), use_cache=False)
    for owner, module in experts_of(model).items():
        for name in (name for name, value in module.named_parameters() if value.ndim == 3):
            values = used.pop(0).dequantize()
            if name == "gate_up_proj" and not module.is_concatenated:
                values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
            state[f"{owner}.{name}"] = values.mT if module.is_transposed else values
    return state


@pytest.mark.parametrize(
    ("family", "format", "recipe", "last"),
    [
        *((family, COMPRESSED, "mxfp4", None) for family in ("mixtral", "granitemoe", "nemotron_h")),
        *((family, COMPRESSED, "fp8", None) for family in ("mixtral", "granitemoe", "nemotron_h")),
        ("qwen3_moe", COMPRESSED, "mxfp4_w4a8", "fp8"),
        ("deepseek_v3", COMPRESSED, "nvfp4", "fp8"),
        ("gpt_oss", "gpt-oss", "mxfp4", "mxfp4_w4a8"),
    ],
)
def test_an_export_reads_back_as_the_values_that_the_forward_multiplied(
    family, format, recipe, last, tmp_path, monkeypatch
):
    model = converted(family, recipe, last)
    moedist.hf.save_pretrained(model, tmp_path, format)
    assert_same(moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).state_dict(), multiplied(model, monkeypatch))


@pytest.mark.parametrize(("recipe", "last"), [("mxfp4", None), ("nvfp4", "fp8")])
def test_compressed_tensors_decodes_each_layer_by_the_group_that_targets_it(recipe, last, tmp_path, monkeypatch):
    library, model = pytest.importorskip("compressed_tensors"), converted("qwen3_moe", recipe, last)
    with moedist.hf.calibrate(model) as calibration:
        want = multiplied(model, monkeypatch)
    moedist.hf.save_pretrained(model, tmp_path, COMPRESSED, calibration=calibration if last else None)
    settings, tensors = json.loads((tmp_path / "config.json").read_text())["quantization_config"], stored(tmp_path)
    config = library.QuantizationConfig.model_validate(settings)
    for owner in experts_of(model):
        matrices = *want[f"{owner}.gate_up_proj"][2].chunk(2), want[f"{owner}.down_proj"][2]
        for kind, matrix in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True):
            layer, linear = f"{owner}.2.{kind}", torch.nn.Linear(1, 1)
            groups = config.config_groups.values()
            (scheme,) = (each for each in groups if library.is_match(layer, linear, each.targets, config.ignore))
            parts = {name.rpartition(".")[2]: value for name, value in tensors.items() if name.startswith(layer)}
            got = library.BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
            assert torch.equal(got, matrix.to("cpu", got.dtype)), layer


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_transformers_reads_an_fp8_export(family, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    model = converted(family, "fp8").bfloat16()
    moedist.hf.save_pretrained(model, tmp_path, COMPRESSED)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert_same(got, {name: value.bfloat16() for name, value in multiplied(model, monkeypatch).items()})


@pytest.mark.parametrize("limit", [7.0, 0.5])  # the second has no fused activation, so its rows keep their order
def test_gpt_oss_s_layout_is_the_published_one_and_transformers_reads_it(limit, tmp_path):
    model = tiny("gpt_oss").bfloat16()
    model.model.layers[0].mlp.experts.limit = limit
    moedist.hf.convert(model, "mxfp4")
    moedist.hf.save_pretrained(model, tmp_path, "gpt-oss")
    prefix = "model.layers.0.mlp.experts."
    assert {name[len(prefix) :]: (x.dtype, *x.shape) for name, x in stored(tmp_path).items() if prefix in name} == {
        "gate_up_proj_blocks": (torch.uint8, E, 2 * I, H // 32, 16),
        "gate_up_proj_scales": (torch.uint8, E, 2 * I, H // 32),
        "gate_up_proj_bias": (torch.bfloat16, E, 2 * I),
        "down_proj_blocks": (torch.uint8, E, H, I // 32, 16),
        "down_proj_scales": (torch.uint8, E, H, I // 32),
        "down_proj_bias": (torch.bfloat16, E, H),
    }
    decoded = transformers.Mxfp4Config(dequantize=True)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoded).state_dict()
    want = model.state_dict()
    for name in (name for name in want if name.endswith("_proj")):
        want[name] = moedist.quant.quantize(want[name].mT, "mxfp4").dequantize().mT.bfloat16()
    assert_same(got, want)


@pytest.mark.parametrize(
    ("family", "format", "recipe"),
    [
        ("nemotron_h", "modelopt", "nvfp4_nvidia"),
        ("gpt_oss", "modelopt", "nvfp4"),
        ("granitemoe", COMPRESSED, Recipe(four_over_six=True)),
    ],
)
def test_a_frozen_model_exports_what_it_would_have_before(family, format, recipe, tmp_path):
    model = converted(family, recipe)
    with moedist.hf.calibrate(model) as calibration:
        model(tokens(), use_cache=False)
    folders = tmp_path / "masters", tmp_path / "frozen"
    for each, path in zip((model, moedist.freeze(copy.deepcopy(model))), folders, strict=True):
        moedist.hf.save_pretrained(each, path, format, calibration=calibration)
    want, got = map(stored, folders)
    for name in [name for name in want if name.endswith("weight_global_scale")]:  # only its reciprocal is frozen
        assert same_bytes(1 / got.pop(name), 1 / want.pop(name))
    assert_same(got, want)
    assert (folders[0] / "config.json").read_text() == (folders[1] / "config.json").read_text()


def test_a_frozen_layer_is_exported_in_nvfp4_whatever_its_recipe_was(tmp_path):
    model = converted("mixtral", "nvfp4", "bf16")
    want = in_fp4(model)
    moedist.freeze(model.model.layers[1])
    moedist.hf.save_pretrained(model, tmp_path, "modelopt")
    assert_same(moedist.hf.from_pretrained(tmp_path, device=BEST_DEVICE).state_dict(), want)


def test_modules_that_share_a_list_of_experts_are_exported_in_one_format_also_when_frozen(tmp_path):
    moedist.hf.convert(model := of_family("ernie4_5_vl_moe"))
    vision = next(module for name, module in experts_of(model).items() if "vision" in name)
    moedist.hf.save_pretrained(model, tmp_path / "masters", "modelopt")
    moedist.hf.save_pretrained(moedist.freeze(copy.deepcopy(model)), tmp_path / "frozen", "modelopt")
    assert_same(stored(tmp_path / "frozen"), stored(tmp_path / "masters"))
    moedist.set_recipe(vision, "bf16")
    with pytest.raises(ValueError, match=r"are stored together.*give them the same recipe"):
        moedist.hf.save_pretrained(model, tmp_path / "mixed", "modelopt")


@pytest.mark.parametrize("format", [None, "modelopt", COMPRESSED])
def test_unused_tensors_are_carried_unquantized_even_into_their_own_folder(format, tmp_path, monkeypatch):
    tiny("deepseek_v3", "cpu", num_nextn_predict_layers=1).save_pretrained(tmp_path)
    unused = {name.replace("layers.2", "layers.3"): x + 1 for name, x in stored(tmp_path).items() if "layers.2" in name}
    rewrite(tmp_path, lambda tensors: tensors.update(unused))
    monkeypatch.setattr(moedist.hf.save, "SHARD_BYTES", 100_000)
    model = moedist.hf.from_pretrained(tmp_path)
    for _ in range(2):
        moedist.hf.save_pretrained(model, tmp_path, format)
        assert_same({name: value for name, value in stored(tmp_path).items() if "layers.3" in name}, unused)
    assert transformers.AutoConfig.from_pretrained(tmp_path).num_nextn_predict_layers == 1
    want = in_fp4(model) if format else model.state_dict()
    assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), want)


SHARDED = [("qwen3_moe", "nvfp4", "fp8", COMPRESSED), ("granitemoe", "mxfp4", "bf16", COMPRESSED)]
SHARDED += [("gpt_oss", "mxfp4", None, "gpt-oss"), ("mixtral", "nvfp4", None, "modelopt")]


def _calibrated(model, mesh):
    with moedist.hf.calibrate(model) as calibration, torch.no_grad():
        for rank in range(2) if mesh is None else [dist.get_rank()]:
            model(tokens(rank), use_cache=False)
    return calibration, torch.tensor(list(calibration.values()))


def _export_all(mesh, path):
    ranges = []
    for family, recipe, last, format in SHARDED:
        model = converted(family, "bf16")  # so that sharding hardly changes the second layer's tokens
        if mesh is not None:
            moedist.shard_experts(model, mesh)
        calibration, as_tensor = _calibrated(model, mesh)
        ranges.append(as_tensor)
        moedist.set_recipe(model, recipe)
        moedist.set_recipe(model.model.layers[-1], last or recipe)
        used = calibration if recipe == "nvfp4" else None
        moedist.hf.save_pretrained(model, path / family, format, calibration=used)
    if mesh is not None:  # only rank 0's calibration counts, so a bad one there must not leave the others waiting
        with pytest.raises((ValueError, RuntimeError), match="calibration has no range"):
            moedist.hf.save_pretrained(model, path / "bad", format, calibration=calibration if dist.get_rank() else {})
    model = converted("mixtral", "bf16")
    if mesh is not None:
        fully_shard(model, mesh=mesh)  # after a forward, its parameters are plain tensors
    return torch.stack([*ranges, _calibrated(model, mesh)[1]])


@pytest.mark.slow
def test_sharded_experts_give_the_export_and_the_ranges_of_one_rank_with_all_batches(tmp_path):
    (first, second), want = on_ranks(2, _export_all, tmp_path / "two"), _export_all(None, tmp_path / "one")
    assert torch.equal(first, second) and (first / want - 1).abs().max() < 1e-5
    for family, *_ in SHARDED:
        folders = tmp_path / "two" / family, tmp_path / "one" / family
        got, want = map(stored, folders)
        for name in [name for name in want if ".input_" in name and name.endswith("scale")]:
            assert error(got.pop(name), want.pop(name)) < 1e-5
        assert_same(got, want)
        assert (folders[0] / "config.json").read_text() == (folders[1] / "config.json").read_text()


def _with_nan(recipe):
    model = converted("mixtral", recipe)
    model.model.layers[1].mlp.experts.gate_up_proj.data[3, -1, 0] = torch.nan
    return model


def _with_a_frozen_head():
    model = converted("mixtral", "nvfp4")
    model.lm_head = moedist.W4A16Linear.from_linear(model.lm_head)
    return model


@pytest.mark.parametrize(
    ("make", "format", "message"),
    [
        (lambda: converted("mixtral", "fp8"), "modelopt", "the recipe 'fp8'.*use 'compressed-tensors' or None"),
        (lambda: converted("mixtral", "mxfp4"), "gpt-oss", "is for gpt-oss, and this is a mixtral"),
        (lambda: converted("gpt_oss", "nvfp4"), "gpt-oss", "one of 'mxfp4', 'mxfp4_w4a8' as `recipe`"),
        (lambda: converted("gpt_oss", "mxfp4", "bf16"), "gpt-oss", r"layers\.1\.mlp\.experts is not quantized"),
        (lambda: converted("gpt_oss", "mxfp4"), COMPRESSED, "no engine reads.*format='gpt-oss'"),
        (lambda: moedist.freeze(converted("gpt_oss", "mxfp4")), "gpt-oss", "is frozen in NVFP4"),
        (lambda: moedist.freeze(converted("mixtral", "bf16", intermediate_size=24)), "modelopt", "rows of 24 values"),
        (_with_a_frozen_head, "modelopt", "lm_head.* is frozen"),
        (lambda: _with_nan("mxfp4"), COMPRESSED, r"experts\.3\.w1 holds NaN"),
        (lambda: _with_nan("fp8"), COMPRESSED, r"experts\.3\.w1 holds NaN"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused(make, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        moedist.hf.save_pretrained(make(), tmp_path, format)
    assert not any(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("family", "recipe", "message"), [("gpt_oss", "nvfp4", "do not load these"), ("qwen3_moe", "mxfp4", "SGLang 1.0")]
)
def test_an_export_that_an_engine_would_skip_warns_at_the_caller(family, recipe, message, tmp_path):
    with pytest.warns(UserWarning, match=message) as caught:
        moedist.hf.save_pretrained(converted(family, recipe), tmp_path, COMPRESSED)
    assert caught.pop(UserWarning).filename == __file__


def test_the_page_s_examples_run(folder, monkeypatch):  # noqa: F811
    monkeypatch.chdir(folder)
    run([re.sub(r'"ibm-granite/.*?"', '"model"', block) for block in blocks_of("export.md")])
    kinds = [{name.rpartition(".")[2] for name in stored(folder / each)} for each in ("plain", "w4a16", "w4a4")]
    assert kinds[0] < kinds[1] and kinds[2] - kinds[1] == {"input_global_scale"}


@pytest.mark.slow
def test_fine_tuning_can_take_input_scales_from_its_last_steps(folder):  # noqa: F811
    options = f"--model={folder}/model", f"--text={folder}/text", f"--output={folder}/out", "--length=16", "--steps=3"
    output = printed_by(0, "scripts/finetune_hf.py", *options, "--format=modelopt", "--calibrate=2")
    scales = [value.item() for name, value in stored(folder / "out").items() if name.endswith("input_scale")]
    assert re.findall(r"step (\d)", output) == ["1", "2", "3"] and len(scales) == 2 * E * 3 and len(set(scales)) == 4
