import gzip
import re
from dataclasses import fields, replace

import pytest
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser

from moedist import BalanceConfig, ExchangeConfig, MoEConfig, Recipe, RouterConfig
from moedist.recipe import NAMES
from moedist.train.__main__ import _help_as_text
from moedist.train.command_line import for_hydra
from moedist.train.settings.presets import PRESETS
from moedist.train.settings.schema import KEYS, values_of
from moedist.train.settings.settings_file import as_yaml
from tests.processes import ROOT
from tests.train.runs import settings

PARTS = {"model.router": RouterConfig, "model.exchange": ExchangeConfig, "recipe": Recipe, "balance": BalanceConfig}


def test_every_field_of_the_layer_is_a_key_with_the_layer_s_default():
    got, plain = values_of(settings("balance=none")), MoEConfig(128, 64, 24, 2)
    parts = {prefix: kind() for prefix, kind in PARTS.items()} | {"model": plain}
    for prefix, part in parts.items():
        for name in (each.name for each in fields(part) if type(getattr(part, each.name)) not in PARTS.values()):
            assert got[f"{prefix}.{name}"] == getattr(part, name)
    assert set(PRESETS["recipe"]) == set(NAMES)


def test_every_key_and_preset_is_on_the_configuration_page():
    page = (ROOT / "docs" / "configuration.md").read_text()
    names = [key.rpartition(".")[2] for key in KEYS] + [name for names in PRESETS.values() for name in names]
    assert [name for name in names if not re.search(rf"`([\w.]+\.)?{re.escape(name)}`", page)] == []


def test_overrides_reach_the_layer():
    got = settings("model=small", "recipe.matmul=bf16", "model.router.scaling_factor=2.5", "parallel=replicated")
    assert (got.model.hidden_size, got.model.recipe.matmul, got.model.router.scaling_factor) == (384, "bf16", 2.5)
    assert not got.parallel.shard_experts
    got = settings("balance=bias", "balance.z_loss=1e-3", "model.router.score_function=sqrtsoftplus").model
    assert (got.balance.z_loss, got.router.score_function, got.router.expert_bias) == (1e-3, "sqrtsoftplus", True)


@pytest.mark.parametrize(
    ("key", "typed", "read", "meant"),
    [
        ("optimizer.lr", "1e-3", "optimizer.lr", 1e-3),
        ("optimizer.lr", "'3E-4'", "optimizer.lr", 3e-4),
        ("optimizer.lr", "off", "optimizer.lr", 0.0),
        ("steps", "1e4", "steps", 10000),
        ("steps", "10_000", "steps", 10000),
        ("seed", "010", "seed", 10),
        ("seed", str(2**62 + 1), "seed", 2**62 + 1),
        ("recipe", "NVFP4-FP8Grad", "recipe.name", "nvfp4_fp8grad"),
        ("model", "Qwen3_30B_A3B", "model.num_layers", 48),
        ("model.activation", "GeGLU", "model.activation", "geglu"),
        ("checkpoint", "off", "checkpoint.enabled", False),
        ("checkpoint.keep", "off", "checkpoint.keep", None),
        ("checkpoint.every", "off", "checkpoint.every", None),
        ("balance.z_loss", "Off", "balance.z_loss", 0.0),
        ("optimizer.max_grad_norm", "None", "optimizer.max_grad_norm", None),
        ("optimizer.max_grad_norm", "inf", "optimizer.max_grad_norm", float("inf")),
        ("model.router.normalize", "off", "model.router.normalize", False),
        ("model.bf16_layers", "-1", "model.bf16_layers", [-1]),
        ("tensorboard", "Yes", "tensorboard", True),
        ("data.text_key", "no", "data.text_key", "no"),
        ("data.tokenizer", "Qwen/Qwen3-0.6B", "data.tokenizer", "Qwen/Qwen3-0.6B"),
        ("data.path", "/My Data (é)/a=1, b's.txt", "data.path", ["/My Data (é)/a=1, b's.txt"]),
        ("data.path", "[/a b/007, /é]", "data.path", ["/a b/007", "/é"]),
    ],
)
def test_a_value_means_what_was_meant_on_the_command_line_and_in_a_file(tmp_path, key, typed, read, meant):
    (tmp_path / "run.yaml").write_text(f"{key}: {typed}  # a comment\n", encoding="utf-16", newline="\r\n")
    for given in (f"{key}={typed}", f"config={tmp_path / 'run.yaml'}"):
        got = values_of(settings(given))[read]
        assert (got, type(got)) == (meant, type(meant))


def test_a_file_is_read_as_a_text_file_of_data_is(tmp_path):
    (tmp_path / "run.yaml.gz").write_bytes(gzip.compress("steps: 7\r\n\ufeffseed: 3".encode("utf-32")))
    assert settings(f"config={tmp_path}/run.yaml.gz") == settings("steps=7", "seed=3")


@pytest.mark.parametrize(
    ("typed", "swept"),
    [
        ("model=glob(*)", ["olmoe", "qwen3-30b-a3b", "small", "tiny"]),
        ("model=glob(*, exclude=[o*, q*])", ["small", "tiny"]),
        ("model=glob('[!oq]*')", ["small", "tiny"]),
        ("model=glob(*, exclude='[oq]*')", ["small", "tiny"]),
        ("balance=glob(*)", ["aux_loss", "bias", "none"]),
        ("parallel=glob([e*, f*])", ["expert", "fsdp"]),
    ],
)
def test_a_glob_sweeps_the_presets_that_make_a_run_of_their_own(typed, swept):
    group = typed.partition("=")[0]
    given, _ = for_hydra([typed, "--multirun"])
    assert OverridesParser.create().parse_override(given).value().filter(PRESETS[group]) == swept
    assert all(settings(f"{group}={name}") for name in swept)


def test_a_file_counts_after_the_presets_and_before_the_command_line(tmp_path):
    text = "model: small\nmodel.top_k: 3\nrecipe: {name: mxfp4, matmul: fp8}\nsteps: 7\nseed: ${steps}\noptimizer:\n"
    (tmp_path / "my run.yaml").write_text(text)
    given = f"config={tmp_path / 'my run.yaml'}"
    got = settings(given, "steps=9")
    assert (got.model.hidden_size, got.model.top_k, got.model.recipe.matmul, got.steps, got.seed) == (
        384,
        3,
        "fp8",
        9,
        9,
    )
    assert settings(given, "recipe=bf16").model.recipe == Recipe.named("bf16")
    (tmp_path / "later.yaml").write_text("steps: 8")
    got = settings(given, f"config={tmp_path}/later.yaml")
    assert (got.model.top_k, got.steps) == (3, 8)


@pytest.mark.parametrize(
    ("model", "rate"),
    [
        ("model=small", 4e-3),
        ("model._target_=my.Model", 4e-3),
        ("model.name=a model.adapter_rank=off", 2e-5),
        ("model.name=a model.adapter_rank=8", 2e-4),
        ("model.name=a model.pretrained=no", 4e-4),
    ],
)
def test_the_default_rate_follows_the_model_and_can_be_interpolated(model, rate):
    got = settings(*model.split(), "optimizer.max_grad_norm=${optimizer.lr}").optimizer
    assert (got.lr, got.max_grad_norm) == (rate, rate)


def test_a_tilde_is_the_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert for_hydra(["hydra.run.dir=~/run"]) == ["hydra.run.dir='/home/me/run'"]
    assert settings("data.path=~/text").data.path == ["/home/me/text"]


def test_a_run_s_settings_file_gives_the_same_settings(tmp_path):
    odd = "data.text_key=010", "data.path=/a: #b", "optimizer.max_grad_norm=inf", "optimizer.lr=1e-5", "balance=bias"
    want = settings("model=olmoe", "model.bf16_layers=[0,-1]", *odd)
    (tmp_path / "settings.yaml").write_text(as_yaml(want))
    assert settings(f"config={tmp_path}/settings.yaml") == want
    assert settings(f"resume={tmp_path}", "steps=9") == replace(want, steps=9, resume=str(tmp_path))


def test_free_arguments_merge_by_key_and_keep_their_types_in_a_run_s_file(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "optimizer:\n  _target_: my.Opt\n  args: {eps: 1e-8, a: {b: Cc}}\noptimizer.args.n: 1"
    )
    got = settings(f"config={tmp_path}/run.yaml", "optimizer.args.a.d=[1,x]", "+optimizer.args={text:'1e3',word:'no'}")
    assert got.optimizer.args == {"eps": 1e-8, "a": {"b": "Cc", "d": [1, "x"]}, "n": 1, "text": "1e3", "word": "no"}
    (tmp_path / "settings.yaml").write_text(as_yaml(got))
    assert settings(f"config={tmp_path}/settings.yaml") == got
    assert settings(f"config={tmp_path}/settings.yaml", "optimizer.args=null").optimizer.args is None


def test_a_key_of_one_kind_of_model_chooses_it(tmp_path):
    want = settings("model=HF", "model.name=Org/Name", "model.config.a=1")
    (tmp_path / "settings.yaml").write_text(as_yaml(want))
    assert want == settings("model.name=Org/Name", "model.config.a=1") == settings(f"config={tmp_path}/settings.yaml")
    assert settings(f"config={tmp_path}/settings.yaml", "model=tiny").model.hidden_size == 128


def test_hydra_s_flags_have_text_for_their_help():
    """Python 3.14 asks that of each flag as it is added."""
    with _help_as_text():
        assert "Uninstall shell completion" in " ".join(get_args_parser().format_help().split())


def test_a_sweep_s_values_stay_a_sweep():
    got = for_hydra(["-m", "recipe=BF16,nvfp4", "data.path=a b.txt,c", "seed=range(3)"])
    assert got == ["recipe=bf16,nvfp4", "data.path='a b.txt','c'", "seed=range(3)", "-m"]


def test_the_switch_turns_four_over_six_on_or_off():
    switch = "switch.step=5", "switch.recipe=nvfp4_w4a8"
    on = settings("recipe=fp8", *switch, "switch.four_over_six=true")
    assert (on.recipe_at(4), on.recipe_at(5)) == (Recipe(name="fp8"), Recipe(name="nvfp4_w4a8", four_over_six=True))
    off = settings("recipe.four_over_six=true", *switch, "switch.four_over_six=false")
    assert off.recipe_at(4).four_over_six and off.recipe_at(5) == Recipe(name="nvfp4_w4a8")


def test_the_switch_keeps_the_fields_that_apply():
    got = settings("recipe.matmul=fp8", "switch.step=5", "switch.recipe=mxfp4")
    assert [got.recipe_at(step) for step in (4, 5)] == [Recipe.named(name, matmul="fp8") for name in ("nvfp4", "mxfp4")]
    assert replace(got, switch=replace(got.switch, recipe="bf16")).recipe_at(6) == Recipe.named("bf16")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+model.topk=3", "model.topk is not a setting; use model.top_k"),
        ("+topk=3", "use model.top_k"),
        ("lr=1", "use optimizer.lr"),
        ("router.normalize=true", "use model.router.normalize"),
        ("+model.recipe=bf16", "model.recipe is not a setting; use recipe"),
        ("model.router=sigmoid", "model.router is a group"),
        ("+step=3", "use steps"),
        ("xyzzy=1", "--help lists them"),
        ("recipe=nvfp8", "no preset 'nvfp8'; use nvfp4"),
        ("~optimizer.schedule", "optimizer.schedule is missing"),
        ("+balance.zloss=1", "use balance.z_loss"),
        ("balance.bias_update_rate=0.1", "expert_bias=True"),
        ("model.bf16_layers=[2]", "from -2 to 1"),
        ("model=hf model.name=a model.activation=swiglu", "model.activation cannot go with model=hf"),
        ("model=tiny model.name=a", "model.name needs model=hf"),
        ("optimizer.args=3", "must be a mapping"),
        ("steps=0", "steps=0"),
        ("steps=2.5", "steps=2.5 must be an integer"),
        ("model.top_k=25", "top_k=25"),
        ("model.num_heads=5", "5 rotary heads"),
        ("model.num_kv_heads=3", "multiple of 3"),
        ("optimizer.lr=fast", "optimizer.lr='fast'"),
        ("optimizer.lr=on", "optimizer.lr='on'"),
        ("optimizer.betas=0.9", "two numbers"),
        ("optimizer.max_grad_norm=0", "use inf for no clipping"),
        ("parallel.device=tpu", "'cuda'"),
        ("tensorboard=maybe", "tensorboard='maybe'"),
        ("switch.recipe=bf16", "both or neither"),
        ("switch.four_over_six=true", "needs switch.step"),
        ("switch.recipe=fp8 switch.step=2 switch.four_over_six=true", "with recipe='fp8' use False"),
        ("switch.recipe=bf16 switch.step=201", "from 1 to 200"),
        ("recipe=bf16 model.intermediate_size=40 switch.recipe=nvfp4 switch.step=2", "multiple of 32"),
        ("data.encoding=klingon", "klingon' is unknown"),
        ("data.path=", "data.path=.* is empty"),
        ("checkpoint.keep=0", "at least 1, or null"),
        ("data.encoding=hex", "hex' is unknown"),
        ("resume=", "has no settings.yaml"),
        ("resume=nowhere", "nowhere has no settings.yaml"),
        ("config=nowhere.yaml", "nowhere.yaml cannot be read"),
    ],
)
def test_bad_settings(overrides, message):
    with pytest.raises(ValueError, match=message):
        settings(*overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nmodel:\n  topk: 2\n", "line 3: model.topk is not a setting; use model.top_k"),
        ("steps: 1\nsteps: 2\n", "line 2: steps is given twice"),
        ("model:\n\ttop_k: 2\n", r"line 2: found character '\\t'"),
        ("steps: {a: 1}\n", "line 1: a value is a mapping"),
        ("model:\xa0small\nsteps: 1\n", "line 2: .* with plain spaces"),
        ("data.text_key:\n", "line 1: .* give it a value"),
        ("# nothing\n", "line 1: no settings"),
        ("steps: 1\n# café\n", "line 2: this is not utf-8 text; save it as UTF-8$"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text, "cp1252" if "é" in text else "utf-8")
    with pytest.raises(ValueError, match=f"run.yaml, {message}"):
        settings(f"config={tmp_path}/run.yaml")
