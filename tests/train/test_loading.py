"""Loading a run of the built-in model, and generating from it."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from moedist.train import export, generate, load_model
from moedist.train.checkpoints.checkpoint import checkpoints_of
from tests.processes import ROOT
from tests.ranks import printed_by
from tests.sides import BEST_DEVICE, same_bytes
from tests.train.bases import train_each, validation_loss
from tests.train.runs import results
from tests.train.test_checkpoints import tensors

RELEASED = ROOT / "tests" / "release" / "11255d3" / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on two ranks that has learned its one sentence, and has switched its recipe since its first checkpoint."""
    folder = tmp_path_factory.mktemp("runs")
    job = "model.hidden_size=64", "model.intermediate_size=32", "model.num_experts=2", "model.num_layers=1"
    job += "steps=30", "log_every=30", "checkpoint.every=20", "optimizer.lr=0.02", "parallel=fsdp"
    assert not train_each(2, folder, {"run": (*job, "recipe=bf16", "switch.step=30", "switch.recipe=fp8")})
    return folder / "run"


@pytest.mark.slow
def test_a_model_has_its_checkpoint_s_weights_and_recipe_and_leaves_the_seed_alone(run):
    state = torch.get_rng_state()
    first, last = load_model(checkpoints_of(run)[0]), load_model(str(run))
    assert torch.equal(torch.get_rng_state(), state) and not last.training
    assert [each.module.moes[0].config.recipe.name for each in (first, last)] == ["bf16", "fp8"]
    assert validation_loss(run) == pytest.approx(results(run)[-1]["validation_loss"], rel=0.01)


def test_a_released_run_loads_and_its_module_still_gives_a_loss(tmp_path):
    stored = tensors(checkpoints_of(shutil.copytree(RELEASED, tmp_path / "run"))[-1])
    model, batch = load_model(RELEASED), torch.arange(34, device=BEST_DEVICE).view(2, 17)
    assert all(same_bytes(value, stored[f"run.model.{name}"]) for name, value in model.module.state_dict().items())
    logits = model(batch[:, :-1]).float()
    assert logits.shape == (2, 16, 256)
    assert model.module(batch).item() == pytest.approx(F.cross_entropy(logits.mT, batch[:, 1:]).item(), rel=1e-6)


def test_the_docs_example_runs(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path / "outputs" / "run")
    monkeypatch.chdir(tmp_path)
    section, names = (ROOT / "docs" / "trainer-models.md").read_text(encoding="utf-8").split("\n## Using a run")[1], {}
    exec(section.split("```python")[1].split("```")[0], names)
    assert names["logits"].shape == (1, 9, 256)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_with_the_last_whole_one(run, tmp_path):
    shard = checkpoints_of(shutil.copytree(run, tmp_path / "run"))[-1] / "__1_0.distcp"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:9000] + bytes(512) + whole[9512:])
    with pytest.raises(ValueError, match=r"step-000030 is damaged.*the last whole checkpoint is .*step-000020"):
        load_model(tmp_path / "run")


@pytest.mark.slow
def test_the_command_continues_a_prompt_beyond_the_sequence_length(run):
    text = printed_by(0, "-m", "moedist.train.generate", run, "--temperature", "0", "the quick br", "--tokens", "22")
    assert text == "the quick brown fox jumps over the\n"


@pytest.mark.slow
def test_sampling_follows_the_seed_and_top_k(run, capsys):
    def printed(*arguments):
        generate.main([str(run), "the q", "--tokens", "9", "--temperature", "5", *arguments])
        return capsys.readouterr().out

    assert printed() == printed() != printed("--seed", "1")
    assert printed("--top-k", "1") == "the quick brow\n"


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (generate, [ROOT / "docs"], "holds no checkpoint"),
        (generate, [ROOT / "nowhere"], "is not a directory"),
        (generate, [RELEASED, "--tokens", "0"], "must be at least 1"),
        (generate, [RELEASED, "--temperature", "-1"], "must be 0 or more"),
        (generate, [RELEASED, "--chat"], "needs a tokenizer with a chat template"),
        (generate, [RELEASED, "--base", "elsewhere"], "has no base model"),
        (export, [RELEASED, "nowhere"], "is not of model=hf"),
    ],
)
def test_bad_arguments_are_refused(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command.main(list(map(str, arguments)))
