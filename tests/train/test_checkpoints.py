import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from moedist.train.checkpoints import checksums
from moedist.train.checkpoints.checkpoint import Progress, checkpoints_of, read_progress
from moedist.train.checkpoints.resume import find_start
from moedist.train.settings.schema import flatten
from moedist.train.stops import Stop
from tests.processes import finished
from tests.sides import same_bytes
from tests.train.runs import BRIEF, figures, launch, results, run, settings

JOB = *BRIEF, "steps=8", "balance=bias", "balance.z_loss=1e-3", "switch.step=7", "switch.recipe=bf16"


def tensors(checkpoint):
    file = checkpoint.parents[1] / "whole.pt"
    dcp_to_torch_save(checkpoint, file)
    state = flatten(torch.load(file, weights_only=False))
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def assert_same_end(got, want):
    ours, theirs = (tensors(checkpoints_of(folder)[-1]) for folder in (got, want))
    assert ours.keys() == theirs.keys() and len(ours) > 50
    assert [name for name in ours if not same_bytes(ours[name], theirs[name])] == []


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    done = run(0, folder, *JOB, "checkpoint.every=3")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "other_ranks"), [("expert", 2), ("fsdp", 0)])
def test_three_ranks_resume_bit_for_bit_and_another_count_goes_on_from_there(tmp_path, parallel, other_ranks):
    whole, same, other, late = (tmp_path / name for name in ("whole", "same", "other", "late"))
    job = *JOB, f"parallel={parallel}", "accumulation_steps=2", "checkpoint.every=3", "checkpoint.keep=null"
    assert run(3, whole, *job).returncode == 0
    assert names(whole) == ["step-000003", "step-000006", "step-000008"]
    resume, resume_late, _ = (f"resume={each}" for each in checkpoints_of(whole))
    for done in (
        run(3, same, resume),
        run(other_ranks, other, resume, "parallel=expert"),
        run(other_ranks, late, resume_late, "parallel=expert"),
    ):
        assert done.returncode == 0, done.stderr
    want = results(whole)[2:]
    assert results(same) == want
    assert_same_end(same, whole)
    for name in ("step", "tokens", "loss"):
        assert [each[name] for each in results(other)] == pytest.approx([each[name] for each in want], rel=0.01)
    # Other ranks draw other noise for stochastic rounding, which moves the norm. The late steps are in bf16.
    for name in ("step", "tokens", "loss", "grad_norm"):
        assert [each[name] for each in results(late)] == pytest.approx([want[-1][name]], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "left"),
    [("writing", ["step-000002", "step-000004.partial"]), ("deleting", ["step-000002.partial", "step-000004"])],
)
def test_a_kill_during_a_save_leaves_a_checkpoint_and_the_same_command_goes_on(tmp_path, unbroken, when, left):
    job = *JOB, "checkpoint.every=2", "checkpoint.keep=1"
    assert run(0, tmp_path, *job, main=("-m", "tests.train.killed", when)).returncode == -signal.SIGKILL
    assert names(tmp_path) == left
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 6, "cut sh')
    assert run(0, tmp_path, *job).returncode == 0
    assert names(tmp_path) == ["step-000008"] and results(tmp_path) == results(unbroken)
    assert_same_end(tmp_path, unbroken)
    discarded = (tmp_path / "metrics.discarded.jsonl").read_text().splitlines()
    assert [line[:10] for line in discarded] == ['{"step": 4'] * (when == "writing") + ['{"step": 6']


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torchrun", "one rank"])
def test_sigterm_saves_and_ends_the_sweep(tmp_path, target):
    job = *BRIEF, "steps=100000", "optimizer.schedule=constant"
    process = launch(2, tmp_path / "sweep", "--multirun", "seed=0,1", *job)
    assert any(line.startswith("step     2/") for line in process.stdout)
    workers = " ".join(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children")).split()
    os.kill(process.pid if target == "torchrun" else max(map(int, workers)), signal.SIGTERM)
    done, first = finished(process), tmp_path / "sweep" / "0"
    step = read_progress(checkpoints_of(first)[-1]).step
    assert done.returncode != 0 and done.stderr.count(f"stopped at step {step} by a signal, and saved {first}") == 1
    assert not (tmp_path / "sweep" / "1").exists()
    if target == "torchrun":
        assert run(2, None, f"resume={first}", f"steps={step + 3}").returncode == 0
        assert run(2, tmp_path / "whole", *job, f"steps={step + 3}").returncode == 0
        assert results(first) == results(tmp_path / "whole")


@pytest.mark.slow
def test_a_loss_that_is_not_finite_replaces_no_checkpoint_and_the_sweep_goes_on(tmp_path, unbroken):
    often = "steps=12", "checkpoint.every=1", "checkpoint.keep=1"
    done = run(2, tmp_path, "--multirun", f"resume={unbroken}", "optimizer.lr=1e38,1e-3", *often)
    assert done.returncode != 0 and done.stderr.count("so the run has stopped") == 1
    assert names(tmp_path / "1") == ["step-000012"]
    for rate in ("1e38", "1e300"):  # weights that still give a finite loss, and ones that do not
        shutil.copytree(unbroken, folder := tmp_path / rate)
        done = run(0, None, f"resume={folder}", f"optimizer.lr={rate}", *often)
        assert done.returncode == 1 and " is nan" in done.stderr
        assert contents(folder / "checkpoints" / "step-000008") == contents(checkpoints_of(unbroken)[-1])
    assert names(folder) == ["step-000008"] and results(folder) == results(unbroken)


def test_a_finished_run_is_left_as_it_is_and_a_running_one_is_not_entered(unbroken):
    before = contents(unbroken)
    done = run(0, unbroken, *JOB)
    assert figures(done, "validation loss") == [round(results(unbroken)[-1]["validation_loss"], 4)]
    with FileLock(unbroken / ".lock"):
        assert "another run is writing to" in run(0, unbroken, *JOB, "steps=9").stderr
    assert contents(unbroken) == before


@pytest.mark.parametrize("damaged", [".metadata", "__0_0.distcp"])
def test_a_damaged_checkpoint_is_named_and_nothing_is_written(tmp_path, unbroken, damaged):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    os.truncate(checkpoints_of(tmp_path)[-1] / damaged, 100)
    before, done = contents(tmp_path), run(0, tmp_path, *JOB, "steps=9")
    assert done.returncode == 1 and "step-000008 is damaged" in done.stderr and "Traceback" not in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("seed=1",), "holds another run: this one changes seed from 0 to 1"),
        (("parallel=fsdp",), "ends its run, so nothing would change parallel.fsdp"),
        (("resume={}", "steps=9", "recipe=mxfp4"), "past switch.step=7.*set switch.recipe=mxfp4"),
        (
            ("resume={}", "steps=9", "recipe.four_over_six=true", "switch.four_over_six=false"),
            "past switch.step=7.*set switch.four_over_six=True",
        ),
        (("steps=7",), "at least the 8"),
        (("resume={}", "model.num_layers=1"), "cannot be resumed with a change of model.num_layers from 2 to 1"),
        (("resume={}", "balance.aux_loss=1"), "cannot be resumed with a change of balance.aux_loss"),
        (("resume={}", "optimizer=muon"), "state of optimizer=adamw, and cannot be resumed with optimizer=muon"),
        (("resume={}/checkpoints/step-000006",), "has checkpoints after"),
    ],
)
def test_what_cannot_be_resumed(unbroken, overrides, message):
    given = replace(settings(*JOB, *(each for each in overrides if "{}" not in each)), resume=None)
    if "{}" in overrides[0]:
        given = replace(given, resume=overrides[0].format(unbroken).removeprefix("resume="))
    with pytest.raises(Stop, match=message):
        find_start(given, unbroken)


def test_changes_are_announced_and_another_vocabulary_or_format_is_refused(tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    given = settings(f"resume={tmp_path}", "switch.recipe=mxfp4")
    start = find_start(given, tmp_path)
    _, notes = start.on_data(Progress(256, 5))
    assert notes[1] == "changed switch.recipe from 'bf16' to 'mxfp4'" and notes[2].endswith("to 5 tokens")
    with pytest.raises(ValueError, match="a vocabulary of 256, and the data 300"):
        start.on_data(Progress(300, 5))
    path = checkpoints_of(tmp_path)[-1] / "progress.json"
    assert json.loads(path.read_text())["version"] == 2
    path.write_text('{"version": 3}')
    (path.parent / checksums.NAME).unlink()
    checksums.write(path.parent, {})
    with pytest.raises(Stop, match="format version 3, and this moedist reads 2"):
        find_start(given, tmp_path)
