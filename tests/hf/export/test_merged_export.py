"""Converted models with adapters, merged in place or as they are saved, and frozen ones in every form."""

import copy
import json
import warnings

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import moedist
from moedist.w4a16.tiled import Tiled
from tests.hf.export.test_calibration import plain_range
from tests.hf.export.test_export import COMPRESSED, converted
from tests.hf.models import E, H, experts_of, step, tiny, tokens, transformers
from tests.hf.stored import assert_same, of_family, rewrite, stored
from tests.model.test_merging import adapted, in_halves, in_mxfp4, matrices, measured, snapshot, updates
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same, error

pytestmark = pytest.mark.filterwarnings("ignore:serve this export with vLLM", "ignore:only ")
save = moedist.hf.save_pretrained


def frozen(family="mixtral", recipe=None, **settings):
    return moedist.freeze(converted(family, "nvfp4", **settings), recipe)


def loaded(folder, **options):
    return moedist.hf.from_pretrained(folder, device=BEST_DEVICE, attn_implementation="eager", **options).eval()


@torch.no_grad()
def logits(model):
    return model(tokens(), use_cache=False).logits


def stock_logits(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", experts_implementation="eager"
    )
    assert not any(info.values())
    return logits(model.to(BEST_DEVICE))


def label(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def unfused_gpt_oss():
    model = tiny("gpt_oss")
    model.model.layers[0].mlp.experts.limit = 0.5
    moedist.hf.convert(model, "bf16")
    return model.eval()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "nemotron_h", "granitemoe", "gpt_oss"])
def test_transformers_gives_the_adapted_model_s_logits_after_either_merge(family, freeze, tmp_path):
    model = adapted(frozen(family) if freeze else converted(family, "bf16"))
    before, want = snapshot(model), logits(model)
    report = save(model, tmp_path / "streamed", merge_adapters=True)
    assert_same(snapshot(model), before)
    assert list(report) == list(experts_of(model)) and report.gain == pytest.approx(1, abs=1e-5)
    assert error(stock_logits(tmp_path / "streamed"), want) < 1e-4

    moedist.merge_adapters(model, dtype=torch.float32 if freeze else None)
    model.save_pretrained(tmp_path / "in place")
    assert_same(stored(tmp_path / "in place"), stored(tmp_path / "streamed"))
    assert error(logits(model), want) < 1e-4


def test_rows_that_an_unfused_activation_takes_as_stored_are_merged_in_that_order():
    model = adapted(moedist.freeze(unfused_gpt_oss()))
    want = logits(model)
    moedist.merge_adapters(model, dtype=torch.float32)
    assert error(logits(model), want) < 1e-4


def test_modules_that_share_a_list_of_experts_are_decoded_and_merged(tmp_path):
    moedist.hf.convert(model := of_family("ernie4_5_vl_moe"))
    save(adapted(moedist.freeze(model)), tmp_path / "streamed", merge_adapters=True)
    moedist.merge_adapters(model, dtype=torch.float32)
    model.save_pretrained(tmp_path / "in place")
    assert_same(stored(tmp_path / "streamed"), stored(tmp_path / "in place"))


@pytest.mark.parametrize(
    ("build", "format"),
    [
        (lambda: converted("qwen3_moe", "nvfp4", "bf16").bfloat16(), COMPRESSED),
        (lambda: in_mxfp4(converted("gpt_oss", "bf16")), "gpt-oss"),
        (lambda: in_halves(converted("mixtral", "bf16")), "modelopt"),
    ],
)
def test_a_merged_export_is_the_export_of_the_merged_model(build, format, tmp_path):
    model = adapted(build())
    report = save(model, tmp_path / "streamed", format, merge_adapters=True)
    assert moedist.merge_adapters(model) == report
    assert save(model, tmp_path / "in place", format) is None
    assert_same(stored(tmp_path / "streamed"), stored(tmp_path / "in place"))


@pytest.mark.parametrize(
    ("format", "recipe", "lost"), [(None, None, False), (COMPRESSED, "fp8", False), (COMPRESSED, None, True)]
)
def test_a_small_update_survives_in_8_and_16_bits_and_the_report_is_of_the_files(format, recipe, lost, tmp_path):
    model = adapted(frozen().bfloat16(), 0.03)
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = save(model, tmp_path, format, merge_adapters=True, recipe=recipe)
    after = matrices(loaded(tmp_path, dtype=torch.float32))
    assert (report.gain, report.noise) == measured(matrices(model), updates(model), after)
    assert report.gain < 0.3 if lost else abs(report.gain - 1) < 0.05
    assert [each.filename for each in caught if "recipe='fp8'" in str(each.message)] == [__file__] * lost
    kinds = {value.dtype for name, value in stored(tmp_path).items() if ".experts." in name and "scale" not in name}
    assert kinds == {torch.uint8 if lost else torch.float8_e4m3fn if recipe else torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "format", "recipe"),
    [("mixtral", None, "bf16"), ("mixtral", COMPRESSED, "fp8"), ("gpt_oss", "gpt-oss", "mxfp4")],
)
def test_a_recipe_exports_frozen_values_as_a_model_with_them_and_that_recipe_would(family, format, recipe, tmp_path):
    model = frozen(family)
    save(model, tmp_path / "frozen", format, recipe=recipe)
    save(model, tmp_path / "codes", "modelopt")
    model = loaded(tmp_path / "codes")
    save(model, tmp_path / "named", format, recipe=recipe)
    moedist.set_recipe(model, recipe)
    save(model, tmp_path / "set", format)
    for folder in (tmp_path / "frozen", tmp_path / "named"):
        assert_same(stored(folder), stored(tmp_path / "set"))
        assert label(folder) == label(tmp_path / "set")


def test_a_save_unpacks_one_frozen_matrix_at_a_time(tmp_path, monkeypatch):
    model, counts, plain = adapted(frozen()), [], Tiled.plain
    monkeypatch.setattr(Tiled, "plain", lambda self: counts.append(len(self.tiles)) or plain(self))
    save(model, tmp_path, merge_adapters=True)
    assert counts == [1] * sum(map(len, updates(model)))


@pytest.mark.parametrize("format", ["modelopt", COMPRESSED])
def test_gate_and_up_keep_their_own_outer_scales(format, tmp_path):
    def rescale(tensors):
        for name in tensors:
            if name.endswith(("w3.weight_scale_2", "w3.weight_global_scale")):
                tensors[name] = tensors[name] * 0.7

    save(converted("mixtral", "nvfp4"), tmp_path / "source", format)
    rewrite(tmp_path / "source", rescale)
    save(loaded(tmp_path / "source", frozen=True), tmp_path / "again", format)
    got, want = (
        {name: 1 / x if "global" in name else x for name, x in stored(tmp_path / each).items()}  # only 1 / x is frozen
        for each in ("again", "source")
    )
    assert_same(got, want)


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "gpt-oss"), ("granitemoe", COMPRESSED)])
def test_mxfp4_is_exported_as_it_was_loaded(family, format, tmp_path):
    source = converted(family, "mxfp4").bfloat16()
    next(iter(experts_of(source).values())).down_proj.data[1] = 0
    save(source, tmp_path / "source", format)
    model = loaded(tmp_path / "source", frozen=True)
    save(model, tmp_path / "again", format)
    assert_same(stored(tmp_path / "again"), stored(tmp_path / "source"))
    save(model, tmp_path / "nvfp4", "modelopt")
    assert all_same(matrices(loaded(tmp_path / "nvfp4", dtype=torch.float32)), matrices(model))


def test_peft_merges_attention_and_we_merge_the_experts(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = adapted(peft.get_peft_model(frozen(), config)).eval()
    want = logits(model)
    with pytest.raises(ValueError, match=r"merge_and_unload\(model\).*merge_adapters=True.*save_adapters"):
        save(model, tmp_path, merge_adapters=True)
    other = copy.deepcopy(model)
    save(model.merge_and_unload(), tmp_path / "streamed", merge_adapters=True)
    assert error(stock_logits(tmp_path / "streamed"), want) < 1e-4
    moedist.merge_adapters(other, dtype=torch.float32)  # the other order
    other.merge_and_unload().save_pretrained(tmp_path / "in place")
    assert_same(stored(tmp_path / "in place"), stored(tmp_path / "streamed"))


def test_a_save_that_would_drop_or_spoil_an_update_is_refused(tmp_path):
    def changed(change, model=None):
        model = model or adapted(converted("mixtral", "nvfp4"))
        change(*(each.mlp for each in model.model.layers))
        return model

    merge = {"merge_adapters": True}
    good, nan = adapted(frozen()), changed(lambda _, last: last.experts.down_proj_lora_B.data[3].fill_(torch.nan))
    for model, options, message in [
        (good, {}, r"merge_adapters=True.*moedist\.hf\.save_adapters"),
        (good, {"format": "modelopt"}, r"merge_adapters=True.*moedist\.hf\.save_adapters"),
        (good, {"merge_adapters": "yes"}, "merge_adapters='yes' is not supported"),
        (good, merge | {"recipe": "fp8"}, "use format='compressed-tensors'"),
        (good, merge | {"recipe": "bf16", "format": "modelopt"}, "use format=None"),
        (good, merge | {"recipe": "int4"}, "recipe='int4' is not supported"),
        (converted("mixtral", "bf16", intermediate_size=48), {"format": COMPRESSED, "recipe": "mxfp4"}, "multiple of"),
        (frozen(), merge, "no adapters to merge"),
        (frozen(), {}, "recipe='bf16' to decode"),
        (nan, merge, "adapters of model.layers.1.mlp.experts hold NaN"),
        (nan, merge | {"format": "modelopt"}, "adapters of model.layers.1.mlp.experts hold NaN"),
        (changed(lambda first, last: setattr(last.experts, "down_proj", first.experts.down_proj)), merge, "is tied"),
        (changed(lambda first, last: setattr(last, "experts", first.experts)), merge, "is the same module"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(model, tmp_path, **options)
    with moedist.disable_adapters(good), pytest.raises(ValueError, match="inside disable_adapters"):
        save(good, tmp_path, **merge)
    assert not any(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("recipe", [None, "nvfp4_w4a8", "nvfp4"])
def test_input_scales_are_advised_against_where_the_layers_have_wider_activations(recipe, tmp_path):
    model = frozen(recipe=recipe)
    with warnings.catch_warnings(record=True, action="always") as caught:
        save(model, tmp_path, "modelopt", calibration=dict.fromkeys(experts_of(model), (1.0, 1.0)))
    assert [each.filename for each in caught if "weight-only" in str(each.message)] == [__file__] * (recipe != "nvfp4")
    assert label(tmp_path)["quant_algo"] == "NVFP4"


@pytest.mark.parametrize("rows", [2, 24])  # few tokens take another path
@pytest.mark.parametrize("recipe", [None, "nvfp4_w4a8"])
def test_the_ranges_of_frozen_layers_include_their_adapters_and_training_goes_on(recipe, rows):
    def ranges(model, run):
        with moedist.hf.calibrate(model) as calibration:
            result = run(model, tokens(rows=rows))
        return torch.tensor(list(calibration.values())), result

    def forward(model, ids):
        with torch.no_grad():
            model(ids, use_cache=False)

    model = adapted(frozen("gpt_oss", recipe, num_hidden_layers=1), 1.0)
    merged = copy.deepcopy(model)
    moedist.merge_adapters(merged, dtype=torch.float32)
    want, limit = ranges(merged, forward)[0], 0.1 if recipe else 1e-5  # e4m3 has steps of 6 to 12%
    in_training, inside = ranges(model, step)
    assert error(in_training, want) < limit and error(ranges(model, forward)[0], want) < limit
    with moedist.disable_adapters(model):
        assert error(ranges(model, forward)[0], want) > 0.15
    outside = step(model, tokens(rows=rows))
    assert len(outside) == 5 and all(error(inside[name], value) < limit for name, value in outside.items())


@pytest.mark.parametrize("recipe", [None, "nvfp4_w4a8"])
def test_a_few_tokens_with_skipped_experts_are_calibrated_with_their_adapters_on_the_kernels_too(recipe, device):
    module = adapted(frozen(recipe=recipe, device=device).model.layers[0].mlp.experts, 1.0)
    x, index = torch.randn(6, H, device=device).bfloat16(), torch.tensor([[0, E], [2, 1], [E, E]] * 2, device=device)
    with moedist.hf.calibrate(module) as calibration, torch.no_grad():
        module(x, index, torch.ones(6, 2, device=device))
    moedist.merge_adapters(module, dtype=torch.float32)
    assert calibration[""] == pytest.approx(plain_range(module, x.float(), index).tolist(), rel=0.1 if recipe else 0.02)


SHARDED = [
    ("gpt_oss", in_mxfp4, "gpt-oss", False),
    ("mixtral", in_halves, "modelopt", False),
    ("gpt_oss", moedist.freeze, None, True),
    ("qwen3_moe", in_halves, COMPRESSED, True),
    ("mixtral", lambda model: model, None, True),
    ("gpt_oss", in_mxfp4, "gpt-oss", True),  # by FSDP alone
]


def _export_all(mesh, path):
    gains = []
    for number, (family, freeze, format, merge) in enumerate(SHARDED):
        model = freeze(converted(family, "nvfp4"))
        by_fsdp = number == len(SHARDED) - 1
        if mesh is not None and not by_fsdp:
            moedist.shard_experts(model, mesh)
        if merge:
            adapted(model)
        if mesh is not None and by_fsdp:
            codes = {p for p in model.parameters() if not p.is_floating_point()}  # torch 2.11 shards only floats
            fully_shard(model, mesh=mesh, ignored_params=codes)
        report = save(model, path / str(number), format, merge_adapters=merge)
        gains += [report.gain] if merge else []
    return gains


@pytest.mark.slow
def test_sharded_frozen_and_adapted_models_give_the_files_and_the_report_of_one_rank(tmp_path):
    assert on_ranks(2, _export_all, tmp_path / "two") == [_export_all(None, tmp_path / "one")] * 2
    for number in map(str, range(len(SHARDED))):
        assert_same(stored(tmp_path / "two" / number), stored(tmp_path / "one" / number))
