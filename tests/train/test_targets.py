"""A user's own model, gate and optimizer."""

import re
import shlex

import pytest
import torch
import yaml

from moedist.train import load_model
from moedist.train.checkpoints.checkpoint import checkpoints_of
from moedist.train.optimizers import configure, make_optimizers
from moedist.train.placement import distribute, make_model
from moedist.train.ranks import Ranks
from tests.processes import ROOT
from tests.sides import BEST_DEVICE, GPU, all_same
from tests.train.bases import resuming, train_each, validation_loss
from tests.train.runs import results, settings
from tests.train.test_checkpoints import tensors

OWN, ALONE = "tests.train.own", Ranks(0, 1, BEST_DEVICE)
SMALL = "model.hidden_size=32", "model.intermediate_size=32", "model.num_experts=4"
MODEL, GATE = f"model._target_={OWN}.Model", f"model.gate._target_={OWN}.Gate"
SECTION = (ROOT / "docs" / "trainer-models.md").read_text(encoding="utf-8").split("\n## Your own")[1].split("\n## ")[0]
EXAMPLES = [shlex.split(line) for line in re.findall(r"^python -m moedist.train (.*)", SECTION, re.MULTILINE)]


def prepared(*overrides):
    given = settings(*SMALL, *overrides)
    model = make_model(given, 256, ALONE)
    distribute(model, given, ALONE)
    return model, make_optimizers(model.module, given.optimizer), given


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "mine.py").write_text(SECTION.split("```python")[1].split("```")[0])
    optimizer = "optimizer._target_=torch.optim.RMSprop", "optimizer.args.momentum=0.5", "optimizer.lr=1e-3"
    jobs = {"all": (MODEL, "model.args.spare=true", GATE, "balance=bias", *optimizer, "accumulation_steps=2")}
    exact = MODEL, "recipe=bf16", "balance=none", "model.args.experts_on=meta"
    jobs |= {"expert": exact, "replicated": (*exact, "parallel=replicated")}
    jobs |= {"fsdp": (*exact, "parallel=fsdp", "activation_checkpointing=true")}
    jobs["stateless"] = MODEL, "optimizer._target_=torch.optim.SGD"
    jobs |= {f"example {number}": each for number, each in enumerate(EXAMPLES)}
    jobs = {name: (*SMALL, *job) for name, job in jobs.items()}
    jobs |= {f"{name} resumed": resuming(folder / name) for name in ("all", "stateless")}
    changes = "model.args.depth=3", "model.gate.args.biased=true", "optimizer.args.momentum=0.1"
    jobs |= {change: resuming(folder / "all", change) for change in changes}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        refusals = train_each(2, folder, jobs)
        assert tuple(refusals) == changes and all("cannot be resumed with a change of" in e for e in refusals.values())
        yield folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stateless", "all"])
def test_a_run_resumes_bit_for_bit_and_loads(runs, name):
    last = results(runs / name)[-1]
    ours, theirs = (tensors(checkpoints_of(runs / each)[-1]) for each in (name, f"{name} resumed"))
    assert results(runs / f"{name} resumed") == [last] and all_same(ours.values(), [theirs[key] for key in ours])
    assert validation_loss(runs / name) == pytest.approx(last["validation_loss"], rel=0.02 if GPU else 2e-3)


@pytest.mark.slow
def test_the_targets_are_saved_and_a_gate_of_one_s_own_is_counted_and_balanced(runs):
    saved, last = yaml.safe_load((runs / "all" / "settings.yaml").read_text()), results(runs / "all")[-1]
    assert (saved["model"]["_target_"], saved["model"]["args"]) == (f"{OWN}.Model", {"spare": True})
    assert saved["optimizer"]["args"] == {"momentum": 0.5}
    assert [sum(layer) for layer in last["expert_tokens"] + last["validation_expert_tokens"]] == [4 * 16 * 2] * 4
    assert all(0.05 < each < 0.4 for each in last["quantization_error"])
    assert all(block.gate.expert_bias.any() for block in load_model(runs / "all").module.blocks)


@pytest.mark.slow
def test_every_placement_takes_the_same_steps(runs):
    for key in ("loss", "grad_norm"):
        want, *others = ([each[key] for each in results(runs / name)] for name in ("expert", "replicated", "fsdp"))
        assert others == [pytest.approx(want, rel=0.02 if GPU else 1e-5)] * 2


@pytest.mark.slow
def test_the_docs_examples_learn(runs):
    ends = [results(runs / f"example {number}") for number in range(3)]
    assert all(last["loss"] < first["loss"] for first, _, last in ends)
    assert len(ends[0][0]["expert_tokens"]) == 4
    assert load_model(runs / "example 1").module.moes[0].gate.temperature == 2


def test_a_model_keeps_the_values_and_ties_that_it_made():
    model, _, _ = prepared(MODEL, "model.args.experts_on=meta", "model.bf16_layers=[-1]")
    module = model.module
    assert module.head.weight is module.embedding.weight and module.factor == 0.5
    assert module.embedding.weight.std().item() == pytest.approx(0.1, rel=0.1)
    assert [block.config.recipe.name for block in module.blocks] == ["nvfp4", "bf16"]


def test_an_argument_with_a_target_of_its_own_is_made_first():
    model, _, _ = prepared(MODEL, "model.args.depth={_target_: builtins.len, _args_: [[7, 8, 9]]}")
    assert len(model.blocks) == 3


def test_an_optimizer_gets_the_rate_and_those_hyperparameters_that_it_has():
    _, (optimizer,), given = prepared("optimizer._target_=torch.optim.SGD", "optimizer.args.momentum=0.9")
    configure(optimizer, 2.0, given.optimizer)
    found = {(each["lr"], each["momentum"], each["weight_decay"], "betas" in each) for each in optimizer.param_groups}
    assert type(optimizer) is torch.optim.SGD and found == {(2, 0.9, 0.1, False), (2, 0.9, 0, False)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=custom"], "model=custom needs model._target_"),
        (["model._target_=nowhere.Model"], "model._target_=nowhere.Model cannot be made"),
        ([MODEL, "model.args.dept=1"], r"must take \(MoEConfig, int\) and the keys of model.args: .*'dept'"),
        ([MODEL, "model.num_heads=2"], "model.num_heads cannot go with model=custom"),
        ([MODEL, "model.bf16_layers=[2]"], "model.bf16_layers=2"),
        (["model._target_=builtins.slice"], "gave a slice; it must give a torch.nn.*Module"),
        ([f"model._target_={OWN}.GivesLoss"], r"gave the shape \[\] .* it must give a tensor of logits"),
        ([f"model._target_={OWN}.with_another_config"], "has no moedist.MoE with the config that it was given"),
        ([f"model._target_={OWN}.with_a_meta_buffer"], "is on the meta device and has no reset_parameters"),
        (["model.gate.args.biased=false"], "name it as model.gate._target_"),
        ([f"{GATE}OfTokensAlone", "balance=none"], r"must have a forward\(x, mask, \*, replay\)"),
        ([GATE, "balance=aux_loss"], "balance.aux_loss=0.03 is applied by moedist's gate"),
        ([GATE, "balance=bias", "model.gate.args.biased=false"], "needs the gate to have a float32 buffer"),
        ([MODEL, "+model.depth=1"], "An argument of model._target_ goes under model.args"),
        (["optimizer.args.eps=1"], "name it as optimizer._target_"),
        (["optimizer=muon", "optimizer._target_=torch.optim.SGD"], "cannot go with optimizer=muon"),
        (["optimizer._target_=torch.optim.SGD", "optimizer.args.lr=1"], "set optimizer.lr"),
        (["optimizer._target_=torch.optim.SGD", "optimizer.betas=[0.5,0.5]"], "would be ignored"),
    ],
)
def test_a_broken_contract_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        prepared(*overrides)
