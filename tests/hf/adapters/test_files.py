"""`save_adapters` and `load_adapters`, with stock PEFT as the other reader and writer."""

import json
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import moedist
from moedist.w4a16.weight import FrozenWeight
from tests.hf.adapted import BOTH, adapted, assert_alike, converted, in_peft, logits, snapshot, trained
from tests.hf.models import E, H, I, tiny, tokens
from tests.processes import python
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, error

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FAMILIES = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "nemotron_h"]
STOCK = """
import pathlib, sys, warnings, peft, torch, transformers
ids = torch.load(pathlib.Path(sys.argv[1], "ids"))
for case in pathlib.Path(sys.argv[1]).glob("*/"):
    model = transformers.AutoModelForCausalLM.from_pretrained(case / "base", experts_implementation="eager")
    model = peft.PeftModel.from_pretrained(model, case / "adapters", strict_adapter_check="error")
    torch.save(model(ids, use_cache=False).logits, case / "logits")
assert "moedist" not in sys.modules
"""


def by_stock_peft(model, folder):
    return pytest.importorskip("peft").PeftModel.from_pretrained(model, folder, strict_adapter_check="error")


@pytest.mark.slow
def test_stock_peft_in_another_process_gives_our_logits(tmp_path):
    cases = {family: (family, adapted(family)) for family in FAMILIES}
    options = {"use_rslora": True, "lora_dropout": 0.1, "rank_pattern": {".*_proj": 3}, "modules_to_save": ["norm"]}
    cases["with attention"] = "gpt_oss", trained(in_peft(adapted("gpt_oss"), **options))
    for name, (family, model) in cases.items():
        tiny(family).save_pretrained(tmp_path / name / "base")
        moedist.hf.save_adapters(model, tmp_path / name / "adapters")
    torch.save(tokens(device="cpu"), tmp_path / "ids")
    python("-c", STOCK, str(tmp_path))
    for name, (family, model) in cases.items():
        assert_alike(model, torch.load(tmp_path / name / "logits").to(BEST_DEVICE))
        assert error(logits(model), logits(tiny(family))) > 0.01


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("deepseek_v3", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("nemotron_h", {"target_modules": [], "target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["layers.1.block_sparse_moe.experts.down_proj"]}),
        ("qwen3_moe", {"target_parameters": BOTH[:1], "modules_to_save": ["lm_head"], "layers_to_transform": [1]}),
        ("gpt_oss", {"target_parameters": BOTH, "use_rslora": True, "rank_pattern": {"down_proj": 5},
                     "alpha_pattern": {r"0\.mlp\.experts\.gate_up_proj": 7}}),
    ],
)  # fmt: skip
def test_stock_peft_s_files_load_and_are_saved_again(family, settings, tmp_path):
    stock = trained(in_peft(tiny(family), **settings))
    stock.save_pretrained(tmp_path / "theirs")
    moedist.hf.load_adapters(model := converted(family), tmp_path / "theirs")
    assert_alike(model, stock)
    assert all(
        each.requires_grad == ("lora_" in name or ".default." in name) for name, each in model.named_parameters()
    )
    moedist.hf.save_adapters(model, tmp_path / "ours")
    assert_alike(by_stock_peft(tiny(family), tmp_path / "ours"), stock)
    moedist.hf.load_adapters(trained(model, 2), tmp_path / "ours")
    assert_alike(model, stock)


def test_a_file_with_a_layer_for_each_expert_is_the_sum_of_its_terms(tmp_path):
    pytest.importorskip("peft")
    want, tensors = tiny("mixtral"), {}
    for number, layer in enumerate(want.model.layers):
        for expert in range(E):
            gate, up = layer.mlp.experts.gate_up_proj.data[expert].chunk(2)
            for kind, weight in {"w1": gate, "w3": up, "w2": layer.mlp.experts.down_proj.data[expert]}.items():
                a, b = 0.1 * torch.randn(2, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], 2)
                stem = f"base_model.model.model.layers.{number}.block_sparse_moe.experts.{expert}.{kind}"
                tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
                weight += 1.5 * (b @ a).to(weight.device)
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["w1", "w2", "w3"]}
    (tmp_path / CONFIG).write_text(json.dumps(config))
    moedist.hf.load_adapters(model := converted("mixtral"), tmp_path)
    assert_alike(model, want)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_frozen_experts_have_the_same_files_and_are_never_copied(family, tmp_path, monkeypatch):
    model = trained(in_peft(adapted(family, frozen=True)))
    moedist.hf.save_adapters(trained(in_peft(adapted(family))), tmp_path / "wide")
    monkeypatch.setattr(FrozenWeight, "_save_to_state_dict", lambda *_: pytest.fail("the codes were copied"))
    model.save_pretrained(tmp_path / "frozen")
    assert (tmp_path / "frozen" / WEIGHTS).read_bytes() == (tmp_path / "wide" / WEIGHTS).read_bytes()
    moedist.hf.load_adapters(other := converted(family, frozen=True), tmp_path / "wide")
    assert torch.equal(logits(other), logits(model))


def test_some_layers_other_ranks_and_other_trained_parameters(tmp_path):
    model = converted("deepseek_v3").requires_grad_(False)
    moedist.add_adapters(model.model.layers[2], 3, 0.7)
    for parameter in (model.model.layers[1].mlp.gate.weight, model.model.layers[2].mlp.experts.down_proj):
        parameter.requires_grad_().data.mul_(2)
    moedist.hf.save_adapters(trained(model), tmp_path / "first")
    moedist.hf.load_adapters(other := converted("deepseek_v3"), tmp_path / "first")
    assert torch.equal(logits(other), logits(model))
    moedist.hf.save_adapters(other, tmp_path / "second")
    assert (tmp_path / "first" / WEIGHTS).read_bytes() == (tmp_path / "second" / WEIGHTS).read_bytes()
    assert_alike(by_stock_peft(tiny("deepseek_v3"), tmp_path / "second"), model)


def test_resized_embeddings_are_saved_with_the_adapters(tmp_path):
    model, other = adapted(frozen=True), converted(frozen=True)
    for each in (model, other):
        each.resize_token_embeddings(70, mean_resizing=False)
    moedist.hf.save_adapters(model, tmp_path)
    moedist.hf.load_adapters(other, tmp_path)
    assert torch.equal(logits(other), logits(model))


def layers(activation):
    torch.manual_seed(0)
    config = moedist.MoEConfig(H, I, E, 2, activation=activation, shared_intermediate_size=48, recipe="bf16")
    return nn.Sequential(moedist.MoE(config), moedist.MoE(config))


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_our_layers_shared_experts_are_linear_layers_in_the_file(activation, tmp_path):
    model, x = trained(moedist.add_adapters(layers(activation), 4, 6)), torch.randn(9, H)
    moedist.hf.save_adapters(model, tmp_path)
    moedist.hf.load_adapters(other := layers(activation), tmp_path)
    assert snapshot(other) == snapshot(model)

    tensors = load_file(tmp_path / WEIGHTS)
    tensors = {key: value * 2 if "up_proj.lora_A" in key else value for key, value in tensors.items()}  # unlike gate's
    save_file(tensors, tmp_path / WEIGHTS)
    moedist.hf.load_adapters(other := layers(activation), tmp_path)
    want = layers(activation)
    for name in json.loads((tmp_path / CONFIG).read_text())["target_modules"]:
        a, b = (tensors[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
        want.get_submodule(name).weight.data += 1.5 * b @ a
    assert error(other[1].shared_experts(x), want[1].shared_experts(x)) < 1e-5


def edited(**changes):
    return lambda folder: (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def with_tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def without(ending):
    return with_tensors(lambda all: {key: value for key, value in all.items() if not key.endswith(ending)})


DAMAGES = {
    "no adapter_config.json": lambda folder: (folder / CONFIG).unlink(),
    "has no weights": lambda folder: (folder / WEIGHTS).unlink(),
    "not valid JSON": lambda folder: (folder / CONFIG).write_text("{"),
    "is truncated": lambda folder: os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 4),
    "use_dora=True": edited(use_dora=True),
    "a_later_option=1": edited(a_later_option=1),
    "peft_type='IA3'": edited(peft_type="IA3"),
    "init_lora_weights='pissa'": edited(init_lora_weights="pissa"),
    "target_parameters=3": edited(target_parameters=3),
    "rank of .* must be": edited(r=0, rank_pattern={}),
    "has the shape": edited(rank_pattern={}),
    "1.mlp.experts.lora_B.weight is missing": without("1.mlp.experts.lora_B.weight"),
    "1.self_attn.v_proj.lora_B.weight is missing": without("1.self_attn.v_proj.lora_B.weight"),
    "no place for extra": with_tensors(lambda all: all | {"extra": torch.ones(1)}),
    "no finite floats": with_tensors(lambda all: {key: value / 0 for key, value in all.items()}),
}


def test_a_bad_file_changes_nothing(tmp_path):
    source, models = trained(in_peft(adapted()), 2), [converted(frozen=True), in_peft(adapted())]
    before = [snapshot(model) for model in models]
    for number, (message, damage) in enumerate(DAMAGES.items()):
        moedist.hf.save_adapters(source, folder := tmp_path / str(number))
        damage(folder)
        for model in models:
            with pytest.raises(ValueError, match=message):
                moedist.hf.load_adapters(model, folder)
    assert [snapshot(model) for model in models] == before


def test_a_file_for_another_model_changes_nothing(tmp_path):
    moedist.hf.save_adapters(in_peft(adapted()), tmp_path)
    moedist.hf.convert(wider := tiny("qwen3_moe", moe_intermediate_size=2 * I))
    moedist.hf.convert(shorter := tiny("qwen3_moe", num_hidden_layers=1))
    moedist.hf.convert(longer := tiny("qwen3_moe", num_hidden_layers=3))
    for message, model in {
        "has the shape": wider,
        "no place for model.layers.1": shorter,
        "the file has none for it": moedist.add_adapters(longer, 4),
        "no place for model.layers.0.mlp": converted("granitemoe"),
        "the rank 8, and the file's have 4": adapted(rank=8),
        "PEFT scales .* by 4.0, and the file by 1.5": in_peft(adapted(), lora_alpha=8),
        "has no experts": tiny(),
    }.items():
        before = snapshot(model)
        with pytest.raises(ValueError, match=message):
            moedist.hf.load_adapters(model, tmp_path)
        assert snapshot(model) == before


def test_a_save_that_fails_leaves_the_old_files(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no adapters to save"):
        moedist.hf.save_adapters(converted(), tmp_path)
    moedist.hf.save_adapters(model := adapted(), tmp_path)
    rename = os.rename

    def failing(source, target):
        if source.name == WEIGHTS and target.parent == tmp_path:
            raise OSError("the disk is full")
        rename(source, target)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(OSError, match="the disk is full"):
        moedist.hf.save_adapters(adapted(rank=2), tmp_path)
    moedist.hf.load_adapters(other := converted(), tmp_path)
    assert torch.equal(logits(other), logits(model))


def test_adapters_are_refused_beside_the_weights_that_they_were_merged_into(tmp_path):
    moedist.hf.save_pretrained(model := adapted(), tmp_path, merge_adapters=True)
    before = sorted(tmp_path.iterdir())
    for save in (partial(moedist.hf.save_adapters, model), model.save_pretrained, in_peft(adapted()).save_pretrained):
        with pytest.raises(ValueError, match=r"holds a model's weights.* use another folder"):
            save(tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    moedist.hf.save_adapters(model, tmp_path / "adapters")  # as the error advises
    assert_alike(type(model).from_pretrained(tmp_path).to(BEST_DEVICE), model)


def test_wrappers_leave_the_names_alone(tmp_path):
    moedist.hf.save_adapters(plain := trained(in_peft(adapted())), tmp_path / "plain")
    model = in_peft(adapted())
    blocks = model.get_base_model().model.layers
    blocks[0], blocks[1] = checkpoint_wrapper(blocks[0]), torch.compile(blocks[1])
    moedist.hf.load_adapters(torch.compile(model), tmp_path / "plain")
    assert all(torch.equal(*pair) for pair in zip(model.parameters(), plain.parameters(), strict=True))
    moedist.hf.save_adapters(torch.compile(model), tmp_path / "wrapped")
    for name in (CONFIG, WEIGHTS):
        assert (tmp_path / "wrapped" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


def _on_shards(mesh, folder):
    results = {}
    for kind in ("ddp", "fsdp"):
        moedist.shard_experts(model := converted("gpt_oss"), mesh)
        moedist.hf.load_adapters(model, folder / "whole")
        if kind == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh, ignored_params=set(moedist.expert_parameters(model)))
        moedist.hf.load_adapters(model, folder / "other")
        results[kind] = logits(model)
        moedist.hf.save_adapters(model, folder / kind)
    with pytest.raises(RuntimeError if dist.get_rank() else ValueError, match="is a file"):
        moedist.hf.save_adapters(model, folder / "whole" / CONFIG)
    moedist.shard_experts(model := converted(frozen=True), mesh)
    with pytest.raises(ValueError, match=r"moedist\.add_adapters"):
        in_peft(model, target_modules="all-linear")
    assert not any("lora" in name for name, _ in model.named_parameters())
    with pytest.raises(ValueError, match=r"moedist\.add_adapters"):
        moedist.shard_experts(in_peft(converted(), target_parameters=BOTH), mesh)
    return results


@pytest.mark.slow
def test_each_rank_takes_its_share_and_the_first_writes_all(tmp_path):
    moedist.hf.save_adapters(model := trained(in_peft(adapted("gpt_oss"))), tmp_path / "whole")
    moedist.hf.save_adapters(trained(model, 2), tmp_path / "other")
    for results in on_ranks(2, _on_shards, tmp_path):
        for kind, got in results.items():
            assert_alike(model, got.to(BEST_DEVICE))
            assert (tmp_path / kind / WEIGHTS).read_bytes() == (tmp_path / "other" / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_the_experts_adapters_need_no_peft(tmp_path):
    code = """
import sys
sys.modules["peft"] = None
import moedist, torch
made = [moedist.MoE(moedist.MoEConfig(32, 32, 4, 2)) for _ in range(2)]
moedist.hf.save_adapters(moedist.add_adapters(made[0], 2), sys.argv[1])
moedist.hf.load_adapters(made[1], sys.argv[1])
print(torch.equal(*(each.experts.down_proj_lora_A for each in made)))
"""
    assert python("-c", code, str(tmp_path)) == "True\n"
