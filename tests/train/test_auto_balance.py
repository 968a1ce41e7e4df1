import shutil

import pytest

from moedist import BalanceConfig
from moedist.train.checkpoints.resume import find_start
from moedist.train.settings.settings_file import as_yaml, read_settings
from moedist.train.stops import Stop
from tests.processes import ROOT
from tests.train.runs import BRIEF, results, run, settings

RELEASED = ROOT / "tests" / "release" / "11255d3" / "run"
BIASED = "model.router.score_function=sigmoid model.router.expert_bias=true"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("", {"aux_loss": 0.03}),
        ("balance=none", {}),
        ("balance.z_loss=1e-3", {"z_loss": 1e-3}),
        ("balance.z_loss=0", {}),
        ("balance.aux_loss=0.01", {"aux_loss": 0.01}),
        (f"balance.bias_update_rate=0.01 {BIASED}", {"bias_update_rate": 0.01}),
        ("balance=aux_loss balance.z_loss=1e-3", {"aux_loss": 0.03, "z_loss": 1e-3}),
        ("balance.z_loss=${balance.aux_loss}", {}),
        ("optimizer.weight_decay=${balance.aux_loss}", {}),
        ("balance.aux_loss=${optimizer.lr}", {"aux_loss": 4e-3}),
        ("seed=${steps}", {"aux_loss": 0.03}),
        ("model.gate._target_=my.Gate", {}),
        ("model=hf model.name=a", {}),
    ],
)
def test_the_default_holds_only_while_nothing_is_said_of_balancing(tmp_path, typed, meant):
    (tmp_path / "run.yaml").write_text("steps: 5\n" + typed.replace(" ", "\n").replace("=", ": "))
    for given in (typed.split(), [f"config={tmp_path}/run.yaml"]):
        assert settings(*given).model.balance == BalanceConfig(**meant)


def test_a_transformers_model_has_its_own_loss_until_a_balancing_is_given(tmp_path):
    (tmp_path / "settings.yaml").write_text(as_yaml(settings("model.name=a")))
    for start in ("model.name=a", f"config={tmp_path}/settings.yaml"):
        assert settings(start).model.own_aux_loss is True
        assert settings(start, "balance=none").model.own_aux_loss is False
        assert settings(start, "model.own_aux_loss=off").model.own_aux_loss is False


def test_a_released_settings_file_without_balancing_gives_none(tmp_path):
    text = (RELEASED / "settings.yaml").read_text().replace("bias_update_rate: 0.01", "bias_update_rate: 0.0")
    (tmp_path / "settings.yaml").write_text(text)
    got = settings(f"config={tmp_path}/settings.yaml")
    assert got == read_settings(tmp_path) and got.model.balance == BalanceConfig()
    assert settings(f"resume={tmp_path}").model == got.model


@pytest.mark.slow
def test_a_directory_that_is_named_by_interpolation_gets_the_released_values(tmp_path):
    done = run(0, tmp_path / "${optimizer.lr}_${balance.aux_loss}", *BRIEF, "recipe=bf16", "steps=1")
    assert done.returncode == 0 and "no balancing" in done.stdout, done.stderr
    assert read_settings(tmp_path / "0.004_0.0").model.balance == BalanceConfig()


def test_damaged_settings_in_the_directory_are_left_for_resuming_to_name(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    (folder / "settings.yaml").write_bytes(bytes(100))
    with pytest.raises(Stop, match=r"settings.yaml is damaged .* give resume=.*step-000002"):
        find_start(settings(run=folder), folder)


@pytest.mark.slow
def test_a_sweep_that_began_without_balancing_goes_on_without_it_and_a_new_one_has_it(tmp_path):
    """`balance=none` leaves the files that the same command without it left when that was the default."""
    job = "--multirun", *BRIEF, "recipe=bf16", "steps=4", "checkpoint.every=2", "seed=0,1"
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert run(0, whole, *job, "balance=none").returncode == 0
    shutil.copytree(whole / "0", cut / "0", ignore=shutil.ignore_patterns("step-000004"))
    done = run(0, cut, *job)
    assert done.returncode == 0 and done.stdout.count("keeping balance=none") == 2, done.stderr
    assert [results(cut / each) for each in "01"] == [results(whole / each) for each in "01"]
    assert run(0, tmp_path / "new", *job, "seed=0", "balance=none,auto").returncode == 0
    assert ["aux_loss" in results(tmp_path / "new" / each)[-1] for each in "01"] == [False, True]
