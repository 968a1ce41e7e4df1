"""The presets of configs/optimizer/."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moedist.train import loop
from moedist.train.checkpoints.checkpoint import checkpoints_of
from moedist.train.model import LanguageModel
from moedist.train.optimizers import check_available, configure, make_optimizers
from moedist.train.placement import make_model
from moedist.train.ranks import Ranks
from moedist.train.settings.optimizer import OPTIMIZERS
from moedist.train.settings.presets import PRESETS
from tests.flash import flashoptim, needs_flash
from tests.ranks import on_ranks
from tests.sides import GPU, needs_gpu
from tests.train.runs import BRIEF, figures, results, run, settings
from tests.train.test_checkpoints import assert_same_end

NAMES = ["muon", pytest.param("flash_adamw", marks=needs_flash)]
JOB = *BRIEF, "model.num_experts=2", "steps=3", "log_every=1", "checkpoint.every=2"


def test_each_optimizer_has_a_preset_that_differs_from_adamw_s_only_in_its_name():
    assert PRESETS["optimizer"] == sorted(OPTIMIZERS)
    for name in OPTIMIZERS:
        assert settings(f"optimizer={name}").optimizer == replace(settings().optimizer, name=name)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.name=lion"], "optimizer.name='lion' is not supported; use one of 'adamw'"),
        (["optimizer.muon_momentum=0.9"], "needs optimizer=muon"),
        (["optimizer=muon", "optimizer.muon_momentum=1"], "must be from 0 to"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        settings(*overrides)


def test_flash_adamw_without_a_gpu_or_without_its_library_is_refused(tmp_path):
    done = run(0, tmp_path, "optimizer=flash_adamw", "parallel.device=cpu")
    assert done.returncode == 1 and "flash_adamw needs a GPU" in done.stderr and "Traceback" not in done.stderr
    with mock.patch.dict(sys.modules, flashoptim=None), pytest.raises(ValueError, match="extra `flashoptim`"):
        check_available(settings("optimizer=flash_adamw").optimizer, torch.device("cuda"))


def test_muon_takes_the_matrices_of_attention_and_of_the_experts():
    given = settings("optimizer=muon", "optimizer.muon_momentum=0.5", "model.mlp_bias=true", "model.num_layers=1")
    model = LanguageModel(given.model, 256)
    optimizers, names = make_optimizers(model, given.optimizer), {each: name for name, each in model.named_parameters()}
    muon, adamw = ([names[p] for group in each.param_groups for p in group["params"]] for each in optimizers)
    matrices = "moe.experts.gate_up_proj", "moe.experts.down_proj", "attention.qkv.weight", "attention.out.weight"
    assert muon == [f"blocks.0.{name}" for name in matrices] and sorted(muon + adamw) == sorted(names.values())
    configure(optimizers[0], 2.0, given.optimizer)
    assert {(each["lr"], each["momentum"], each["weight_decay"]) for each in optimizers[0].param_groups} == {
        (2, 0.5, 0.1)
    }


def test_flash_adamw_s_olmoe_is_built_in_bf16_and_needs_under_eight_bytes_a_parameter():
    with mock.patch.object(LanguageModel, "to_empty", autospec=True, side_effect=RuntimeError) as allocate:
        with pytest.raises(RuntimeError):
            make_model(settings("model=olmoe", "optimizer=flash_adamw"), 50304, Ranks(0, 1, torch.device("cpu")))
        parameters = list(allocate.call_args.args[0].parameters())
    each_takes = {torch.bfloat16: 7.125, torch.float32: 10.125}
    total = sum(each.numel() * each_takes[each.dtype] for each in parameters)
    assert total / sum(each.numel() for each in parameters) < 7.4


def trained(world, name, folder):
    """Runs on two ranks, each followed by one that resumes it. The last resumes with another placement."""
    device = torch.device("cuda", 0) if GPU else torch.device("cpu")
    if name == "flash_adamw":
        flashoptim()
    if not GPU:
        loop.check_available = lambda *_: None

    def train(run, *overrides):
        (folder / run).mkdir(exist_ok=True)
        loop.train(settings(*overrides), folder / run, Ranks(dist.get_rank(), 2, device))

    whole_experts = "parallel=fsdp", "parallel.shard_experts=false"
    for run_name, placement in [("ddp", ["accumulation_steps=2"]), ("fsdp", whole_experts)]:
        train(run_name, *JOB, f"optimizer={name}", f"data.path={folder / 'text'}", *placement)
        train(f"{run_name} resumed", f"resume={checkpoints_of(folder / run_name)[0]}")
    train("moved", f"resume={checkpoints_of(folder / 'ddp')[0]}", "parallel=fsdp")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_preset_learns_and_resumes_bit_for_bit_and_in_another_placement(tmp_path, name):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    on_ranks(2, trained, name, tmp_path)
    for placement in ("ddp", "fsdp"):
        whole, resumed = tmp_path / placement, tmp_path / f"{placement} resumed"
        first, _, last = results(whole)
        assert last["loss"] < 0.9 * first["loss"] and results(resumed) == [last]
        assert_same_end(resumed, whole)
    (moved,), want = results(tmp_path / "moved"), results(tmp_path / "ddp")[-1]
    assert moved["validation_loss"] == pytest.approx(want["validation_loss"], rel=0.01)


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_preset_trains_from_the_command_line(tmp_path, name):
    first, *_, last = figures(run(0, tmp_path, *BRIEF, f"optimizer={name}", "steps=20"), "loss")
    assert last < 0.8 * first
