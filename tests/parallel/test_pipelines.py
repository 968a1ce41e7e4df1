"""Pipelines of `torch.distributed.pipelining` with sharded experts in each stage, against one process."""

import copy
import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moedist
from moedist.model.balance import running_sums
from moedist.router.gate import named_gates
from moedist.runtime import compat
from moedist.runtime.pipelines import SPLITS_FUNCTIONS
from moedist.runtime.wrappers import unwrapped
from tests.parallel.problems import FULL, Block, whole
from tests.parallel.test_wrappers import fsdp, fsdp_with_experts
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same, error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MICRO_BATCHES = 4
SINGLE = "ScheduleGPipe", "Schedule1F1B"


class Part(nn.Module):
    """Some of a model's blocks, under the names that they have in the whole."""

    def __init__(self, numbers, seed=0, config=FULL, checkpointed=False):
        super().__init__()
        self.blocks, self.checkpointed = nn.ModuleDict(), checkpointed
        for number in numbers:
            torch.manual_seed(seed + number)
            self.blocks[str(number)] = Block(config).to(BEST_DEVICE)

    def __iter__(self):
        return iter(self.blocks.values())

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def ddp(model, data, mesh):
    moedist.shard_experts(model, mesh)
    return DistributedDataParallel(model, process_group=data.get_group())


def batch(number):
    """Inputs and targets, for two ranks of each stage."""
    return torch.randn(2, 2, MICRO_BATCHES, 5, 64, generator=torch.Generator().manual_seed(number)).to(BEST_DEVICE)


class Pipeline:
    """Two ranks for each stage, and a block in each. With `replicas`, they are copies and not halves of the experts."""

    def __init__(self, meshes, schedule, wrap, replicas=False, scale_grads=True, grouped=True, **options):
        self.pipeline, self.data, inner = meshes["pp"], meshes["dp"], meshes["replicas" if replicas else "dp"]
        rank, count = self.pipeline.get_local_rank(), 2 if schedule in SINGLE else 4
        numbers = [rank, 3 - rank] if "ZBV" in schedule else range(rank, count, 2)
        self.parts = [wrap(Part([number], **options), self.data, inner) for number in numbers]
        self.model, group = nn.ModuleList(self.parts), self.pipeline.get_group()
        if grouped:
            moedist.set_balance_group(self.model, self.data.get_group())
        both = zip(self.parts, numbers, strict=True)
        stages = [pipelining.PipelineStage(part, number, count, BEST_DEVICE, group=group) for part, number in both]
        self.first, self.last, divisor = 0 in numbers, count - 1 in numbers, 1 if scale_grads else MICRO_BATCHES
        self.schedule = getattr(pipelining, schedule)(
            stages[0] if schedule in SINGLE else stages,
            MICRO_BATCHES,
            lambda y, target: mse_loss(y, target) / divisor,
            scale_grads=scale_grads,
        )

    def backward(self, number):
        x, target = batch(number)[:, self.data.get_local_rank()]
        self.schedule.step(*[x] * self.first, target=target if self.last else None)


def make_meshes():
    mesh = init_device_mesh(BEST_DEVICE.type, (2, 2), mesh_dim_names=("pp", "dp"))
    deep = init_device_mesh(BEST_DEVICE.type, (2, 2, 1), mesh_dim_names=("pp", "replicas", "experts"))
    return {"pp": mesh["pp"], "dp": mesh["dp"], "replicas": deep["replicas", "experts"]}


def outcome(parts, norm):
    """By name: the raw gradients, the counts, the biases after their update, and the norm."""
    found = {"norm": norm}
    for part in map(unwrapped, parts):
        moedist.update_balance(part)
        found |= {name: whole(parameter.grad) for name, parameter in part.named_parameters()}
        found |= {name: buffer.clone() for name, buffer in part.named_buffers()}
        found |= {name: each.tokens_per_expert for name, each in moedist.balance_stats(part, over_ranks=True).items()}
    return found


def in_one_process(blocks):
    model, (x, target) = Part(range(blocks)), batch(0).flatten(1, 2)
    mse_loss(model(x), target).backward()
    return outcome([model], nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]))


def scaled_by_the_schedule(model):
    return moedist.accumulate(model, MICRO_BATCHES, balance_scale=1)


def scaled_by_the_loss(model):
    return moedist.accumulate(model, MICRO_BATCHES)


KEEPING = partial(fsdp, reshard_after_forward=False)
CASES = [
    ("ScheduleGPipe", ddp, {}, nullcontext),
    ("Schedule1F1B", fsdp, {"checkpointed": True}, nullcontext),
    ("Schedule1F1B", ddp, {"replicas": True}, nullcontext),
    ("ScheduleGPipe", ddp, {"replicas": True}, scaled_by_the_schedule),
    ("Schedule1F1B", fsdp, {"scale_grads": False}, scaled_by_the_loss),
    ("Schedule1F1B", fsdp_with_experts, {"replicas": True}, nullcontext),
    ("ScheduleInterleaved1F1B", ddp, {}, scaled_by_the_schedule),
    ("ScheduleInterleavedZeroBubble", KEEPING, {"replicas": True}, moedist.no_sync),
    ("ScheduleZBVZeroBubble", KEEPING, {"checkpointed": True}, scaled_by_the_schedule),
]
CASES = [case for case in CASES if SPLITS_FUNCTIONS or "ZeroBubble" not in case[0]]


def all_cases(_):
    meshes, runs = make_meshes(), []
    for schedule, wrap, options, block in CASES:
        run = Pipeline(meshes, schedule, wrap, **options)
        with block(run.model):
            run.backward(0)
        runs.append(outcome(run.parts, moedist.clip_grad_norm_(run.model.parameters(), 1e9, pipeline=run.pipeline)))
    refusals(meshes)
    looks_for_a_stage_once(meshes["dp"])
    return runs


def looks_for_a_stage_once(mesh):
    """Both the counting and the exchange must know of a pipeline. Without training, only the exchange runs."""
    for balance in (FULL.balance, replace(FULL.balance, capacity_factor=1.0)):
        moedist.shard_experts(model := Part([0], config=replace(FULL, balance=balance)), mesh)
        model(x := batch(0)[0, 0])  # the first forward also checks what is around the layer
        for training in (True, False, True):
            with mock.patch.object(compat, "pipeline_call", wraps=compat.pipeline_call) as look:
                model.train(training)(x)
            assert look.call_count == 1


def refusals(meshes):
    run = Pipeline(meshes, "Schedule1F1B", ddp, grouped=False)
    with pytest.raises(ValueError, match=r"divided by 4 twice.*balance_scale=1"), scaled_by_the_loss(run.model):
        run.backward(0)
    parameters = list(run.model.parameters())
    before = [whole(parameter.grad).clone() for parameter in parameters]
    for pipeline in (None, run.data):
        with pytest.raises(ValueError, match=r"of a pipeline's stage \d.*pipeline=mesh"):
            moedist.clip_grad_norm_(parameters, 1e-3, pipeline=pipeline)
    with pytest.raises(ValueError, match="must be a 1-D DeviceMesh or a ProcessGroup"):
        moedist.clip_grad_norm_(parameters, 1e-3, pipeline=meshes["replicas"])
    assert all_same([whole(parameter.grad) for parameter in parameters], before)
    for count in (moedist.update_balance, lambda model: moedist.balance_stats(model, over_ranks=True)):
        with pytest.raises(ValueError, match="give set_balance_group the ranks that run this stage"):
            count(run.model)

    norm = moedist.clip_grad_norm_(parameters, 1e-3, pipeline=run.pipeline.get_group())
    assert all(error(whole(p.grad), grad * 1e-3 / norm) < 1e-4 for p, grad in zip(parameters, before, strict=True))
    if run.first:  # a stage without gradients takes part
        run.model.zero_grad()
    assert 0 < moedist.clip_grad_norm_(parameters, 1, pipeline=run.pipeline) < 1e-3

    moedist.shard_experts(alone := Part([0]), run.data)
    alone(batch(0)[0, 0]).sum().backward()
    with pytest.raises(ValueError, match="would count twice"):
        moedist.clip_grad_norm_(alone.parameters(), 1, pipeline=run.data)


@pytest.mark.slow
def test_gradients_their_norm_and_the_counts_are_those_of_one_process():
    wanted = {blocks: in_one_process(blocks) for blocks in (2, 4)}
    for (schedule, *case), *by_rank in zip(CASES, *on_ranks(4, all_cases), strict=True):
        want = wanted[2 if schedule in SINGLE else 4]
        assert set().union(*by_rank) == want.keys()
        errors = {name: error(got.double(), want[name].double()) for found in by_rank for name, got in found.items()}
        assert {name: each for name, each in errors.items() if not each < 1e-5} == {}, (schedule, case)


class FirstForward(pipelining.ScheduleInterleavedZeroBubble):
    """It runs nothing else, so that no rank is left waiting for a stage that has raised."""

    def step(self, stage):
        stage.forward_maybe_with_nosync(batch(0)[0, 0])


def refused_in_the_first_forward(meshes):
    global_loss = replace(FULL, balance=moedist.BalanceConfig(global_aux_loss=0.1))
    for wrap, config, problem in (
        (KEEPING, global_loss, "give set_balance_group"),
        (ddp, FULL, "splits its backwards, whose gradients DistributedDataParallel does not reduce"),
        (fsdp, FULL, "splits its backwards, whose gradients miss the parameters that FSDP has freed"),
    ):
        numbers, group = range(meshes["pp"].get_local_rank(), 4, 2), meshes["pp"].get_group()
        parts = {number: wrap(Part([number], config=config), meshes["dp"], meshes["dp"]) for number in numbers}
        stages = [pipelining.PipelineStage(part, at, 4, BEST_DEVICE, group=group) for at, part in parts.items()]
        with pytest.raises(ValueError, match=problem if SPLITS_FUNCTIONS else "install torch 2.14 or later"):
            FirstForward(stages, MICRO_BATCHES, mse_loss).step(stages[0])


def optimizer_of(parts, seed=0):
    """Each block has a rate of its own, so the stages' first groups differ."""
    blocks = [(int(name), block) for part in parts for name, block in unwrapped(part).blocks.items()]
    groups = [{"params": block.parameters(), "lr": (1 + number + seed) / 1e3} for number, block in blocks]
    return torch.optim.AdamW(groups, betas=(0.8 + seed / 100, 0.9), fused=True)


def everything(parts, optimizer):
    found = {}
    for part in map(unwrapped, parts):
        found |= {name: whole(value).clone() for name, value in part.state_dict().items()}
        found |= {f"{name} counts": sums["counts"] for name, sums in running_sums(named_gates(part)).items()}
        for name, parameter in part.named_parameters():
            found |= {f"{name} {key}": whole(each).clone() for key, each in optimizer.state.get(parameter, {}).items()}
            group = next(each for each in optimizer.param_groups if parameter in set(each["params"]))
            found[f"{name} settings"] = torch.tensor([group["lr"], *group["betas"]])
    return found


def same(got, want):
    return got.keys() == want.keys() and all_same([got[key] for key in want], want.values())


def resumed(meshes, folder):
    def step(run, optimizer, number):
        moedist.update_balance(run.model)
        run.backward(number)
        if run.last and number == 0:  # so only this stage has a parameter without a state
            next(iter(unwrapped(run.parts[-1]))).linear.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        return everything(run.parts, optimizer)

    run = Pipeline(meshes, "ScheduleInterleaved1F1B", fsdp)
    saved = step(run, optimizer := optimizer_of(run.parts), 0)
    torch.manual_seed(dist.get_rank())
    dcp.save({"run": moedist.TrainingState(run.parts, optimizer)}, checkpoint_id=folder / "pipeline")
    draws, want = [torch.rand(3), torch.rand(3, device=BEST_DEVICE)], step(run, optimizer, 1)

    run = Pipeline(meshes, "ScheduleInterleaved1F1B", fsdp, seed=9, grouped=False)
    state = moedist.TrainingState(run.parts, optimizer := optimizer_of(run.parts, 9))
    dcp.load({"run": state}, checkpoint_id=folder / "pipeline")
    dcp.save({"run": state}, checkpoint_id=folder / "again")  # without a balancing group
    assert all_same([torch.rand(3), torch.rand(3, device=BEST_DEVICE)], draws)
    moedist.set_balance_group(run.model, run.data.get_group())
    assert same(everything(run.parts, optimizer), saved) and same(step(run, optimizer, 1), want)
    return saved


def with_a_dense_stage_and_released_checkpoints(meshes, folder):
    def begin(rate):
        module = Part([1]) if (stage := meshes["pp"].get_local_rank()) else nn.Linear(64, 64, device=BEST_DEVICE)
        optimizer = torch.optim.SGD(module.parameters(), rate * (1 + stage))
        return moedist.TrainingState(module, optimizer), optimizer.param_groups[0]["lr"], stage

    state, rate, stage = begin(1.0)
    released = state.state_dict() | {"unstepped": json.dumps([])}
    for name, key, saved in (("dense", "run", state), ("keys", f"{stage}", released)):
        dcp.save({key: saved}, checkpoint_id=folder / name)
        dcp.load({key: (fresh := begin(5.0)[0])}, checkpoint_id=folder / name)
        assert fresh.optimizers[0].param_groups[0]["lr"] == rate
    with pytest.raises(ValueError, match="no experts on any rank"):
        moedist.TrainingState(linear := nn.Linear(2, 2), torch.optim.SGD(linear.parameters())).state_dict()


def with_repeated_names(meshes, folder):
    def renumbered(part, *_):
        part.blocks = nn.ModuleDict({"0": next(iter(part))})
        return part

    run = Pipeline(meshes, "ScheduleGPipe", renumbered)
    run.backward(0)
    state, key = moedist.TrainingState(run.parts, optimizer_of(run.parts)), str(run.pipeline.get_local_rank())
    with pytest.warns(UserWarning, match="several stages have a parameter blocks.0"):
        dcp.save({"run": state, key: state}, checkpoint_id=folder / "repeated")
        dcp.load({key: state}, checkpoint_id=folder / "repeated")
        with pytest.raises(ValueError, match=r"several stages saved a parameter blocks\.0"):
            dcp.load({"run": state}, checkpoint_id=folder / "repeated")


def checkpoints(_, folder):
    meshes = make_meshes()
    saved = resumed(meshes, folder)
    with_a_dense_stage_and_released_checkpoints(meshes, folder)
    with_repeated_names(meshes, folder)
    refused_in_the_first_forward(meshes)
    return saved


@pytest.mark.slow
def test_each_stage_resumes_with_its_own_settings_counts_and_random_state(tmp_path):
    first, _, second, _ = on_ranks(4, checkpoints, tmp_path)
    assert "blocks.3.linear.weight exp_avg" not in second and "blocks.2.linear.weight exp_avg" in first
    for name in ("pipeline", "again"):  # in one process, with each block in a group of its own stage's number
        parts = [Part([0, 1], 9), Part([2, 3], 9)]
        groups = [{"params": part.parameters()} for part in parts]
        with pytest.raises(ValueError, match="different values of lr"):
            dcp.load({"run": moedist.TrainingState(parts, torch.optim.AdamW(groups))}, checkpoint_id=tmp_path / name)
        for numbers, want in (([0, 2], first), ([1, 3], second)):
            optimizer = optimizer_of(parts := [Part(numbers, 9)], 9)
            dcp.load({"run": moedist.TrainingState(parts, optimizer)}, checkpoint_id=tmp_path / name)
            assert same({key: value.cpu() for key, value in everything(parts, optimizer).items()}, want)


def test_stages_that_repeat_a_name_or_lack_an_optimizer_s_parameters_are_refused():
    first, second = Part([0]), Part([1])
    with pytest.raises(ValueError, match=r"several of model's stages have a parameter blocks\.0"):
        moedist.TrainingState([first, copy.deepcopy(first)], optimizer_of([first]))
    with pytest.raises(ValueError, match="give all of this rank's stages"):
        moedist.TrainingState(first, optimizer_of([first, second])).state_dict()
