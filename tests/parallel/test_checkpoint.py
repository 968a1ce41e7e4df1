"""Saving at one number of ranks, and loading at another."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

import moedist
from moedist.model.balance import running_sums
from moedist.router.gate import named_gates
from tests.parallel.problems import grid, loss_of, make_model, whole
from tests.parallel.test_wrappers import ddp, fsdp, fsdp_with_experts
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def start(wrap, seed, **changes):
    model = wrap(make_model(seed, **changes))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def step(model, optimizer, number):
    moedist.update_balance(model)  # first, so that a checkpoint has counts that wait for their update
    loss_of(model, number).backward()
    optimizer.step()
    optimizer.zero_grad()


def everything(model, optimizer):
    moments = [optimizer.state[p][key] for p in model.parameters() for key in ("step", "exp_avg", "exp_avg_sq")]
    sums = [tensor for layer in running_sums(named_gates(model)).values() for tensor in layer.values()]
    return [whole(tensor).clone() for tensor in (*model.state_dict().values(), *moments, *sums)]


def wraps(world):
    mesh = grid()
    return [
        partial(wrap, world=world, mesh=each) for wrap, each in ((ddp, mesh), (fsdp, world), (fsdp_with_experts, mesh))
    ]


def save(wrap, folder):
    model, optimizer = start(wrap, 0, num_experts=6 if "odd" in folder.name else 12)
    for number in range(2):
        step(model, optimizer, number)
    dcp.save({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder)
    return everything(model, optimizer)


def load(wrap, folder):
    model, optimizer = start(wrap, 1, num_experts=6 if "odd" in folder.name else 12)
    dcp.load({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder)
    loaded = everything(model, optimizer)
    step(model, optimizer, 2)
    return loaded


def save_each(world, folder):
    *_, further = each = wraps(world)
    saved = [save(wrap, folder / str(number)) for number, wrap in enumerate(each)]
    return [*saved, save(further, folder / "odd")], [load(wrap, folder / "alone") for wrap in each]


def load_each(world, folder):
    return [load(partial(ddp, world=world, mesh=world), folder / name) for name in ("0", "1", "2", "odd")]


@pytest.mark.slow
def test_model_optimizer_and_balancing_load_exactly_at_another_number_of_ranks(tmp_path):
    alone = save(lambda model: model, tmp_path / "alone")
    assert all(tensor.any() for tensor in alone)
    by_rank = on_ranks(4, save_each, tmp_path)
    assert all(all_same(got, alone) for _, loaded in by_rank for got in loaded)
    in_one_process = [load(lambda model: model, tmp_path / name) for name in ("0", "1", "2", "odd")]
    for loaded in (in_one_process, *on_ranks(3, load_each, tmp_path)):
        assert [all_same(*pair) for pair in zip(loaded, by_rank[0][0], strict=True)] == [True] * 4


def draws():
    return [torch.rand(4), torch.rand(4, device=BEST_DEVICE)]


def interrupted(world, folder):
    runs, wrap = [], partial(ddp, world=world, mesh=world)
    for pause in (None, 0, 1):
        model, optimizer = start(wrap, 0, recipe="nvfp4")
        torch.manual_seed(dist.get_rank())
        for number in range(3):
            if number == pause:
                dcp.save({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder / str(pause))
                model, optimizer = start(wrap, 1, recipe="nvfp4")
                dcp.load({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder / str(pause))
            step(model, optimizer, number)
        runs.append([*(whole(tensor) for tensor in model.state_dict().values()), *draws()])
    torch.manual_seed(5)
    dcp.save({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder / "in step")
    return runs


def resumed_draws(world, folder):
    out = []
    for name in ("0", "in step"):
        model, optimizer = start(partial(ddp, world=world, mesh=world), 1)
        dcp.load({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder / name)
        out.append(draws())
    return out


@pytest.mark.slow
def test_a_resumed_run_goes_on_bit_for_bit_and_each_rank_has_its_own_random_state(tmp_path):
    for straight, *resumed in on_ranks(2, interrupted, tmp_path):
        assert all(all_same(run, straight) for run in resumed)
    own, in_step = zip(*on_ranks(4, resumed_draws, tmp_path), strict=True)
    for seed, got in ((0, own[:1]), (1, own[1:2]), (5, in_step)):
        torch.manual_seed(seed)
        want = draws()
        assert all(all_same(each, want) for each in got)
    assert all(len(torch.stack(kind).unique(dim=0)) == 4 for kind in zip(*own, strict=True))


def through_full_state_dicts(world):
    full, out = StateDictOptions(full_state_dict=True), []
    for wrap in wraps(world):
        model = wrap(make_model(1))
        set_model_state_dict(model, make_model().state_dict(), options=full)
        out.append(get_model_state_dict(model, options=full))
    for assign in (False, True):
        moedist.shard_experts(model := make_model(1), grid())
        given = make_model().state_dict()
        model.load_state_dict(given, assign=assign)
        assert all(type(tensor) is torch.Tensor for tensor in given.values())
        out.append(get_model_state_dict(model, options=full))
        loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.moe\.experts\.down_proj"):
        ddp(make_model(), world, world).module.load_state_dict(make_model(num_experts=6).state_dict())
    return out


@pytest.mark.slow
def test_a_full_state_dict_goes_in_and_comes_out():
    want = make_model().state_dict()
    for states in on_ranks(4, through_full_state_dicts):
        assert all(state.keys() == want.keys() for state in states)
        assert [all_same([state[key] for key in want], want.values()) for state in states] == [True] * 5


def loaded_from_the_first_rank(mesh, folder):
    moedist.shard_experts(model := make_model(), mesh)
    torch.save(model.state_dict(), folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    before = [whole(parameter).clone() for parameter in model.parameters()]
    model.load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt"))
    with pytest.raises(ValueError, match=r"0\.moe\.experts\.gate_up_proj is another rank's shard"):
        model.load_state_dict(torch.load(folder / f"{1 - dist.get_rank()}.pt"))
    return all_same([whole(parameter) for parameter in model.parameters()], before)


def test_another_rank_s_plain_state_dict_is_refused(tmp_path):
    assert all(on_ranks(2, loaded_from_the_first_rank, tmp_path))


OPTIMIZERS = [torch.optim.NAdam, partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1), torch.optim.SGD]


def with_a_late_and_a_tied_layer(mesh, folder):
    """The last block gets its first gradient at step 2, and the experts have an optimizer of their own."""

    def begin(kind, seed):
        model = make_model(seed).append(make_model(seed + 2)[0])
        model[1].moe = model[0].moe
        wrapped = ddp(model, mesh, mesh)
        experts = list(moedist.expert_parameters(model))
        return wrapped, [kind(experts), kind([p for p in model.parameters() if p not in set(experts)])]

    runs = []
    for number, (kind, pause) in enumerate(itertools.product(OPTIMIZERS, (None, 0, 1))):
        model, optimizers = begin(kind, 0)
        for now in range(3):
            if now == pause:
                dcp.save({"run": moedist.TrainingState(model, optimizers)}, checkpoint_id=folder / str(number))
                model, optimizers = begin(kind, 1)
                dcp.load({"run": moedist.TrainingState(model, optimizers)}, checkpoint_id=folder / str(number))
            loss_of(model, now).backward()
            if now < 2:
                model.module[2].zero_grad()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        runs.append([whole(parameter).detach() for parameter in model.parameters()])
    return runs


@pytest.mark.slow
def test_parameters_that_have_had_no_step_and_tied_ones_resume_exactly(tmp_path):
    for runs in on_ranks(2, with_a_late_and_a_tied_layer, tmp_path):
        assert [all_same(run, runs[number // 3 * 3]) for number, run in enumerate(runs)] == [True] * 9


def test_taking_the_state_changes_nothing_and_bad_ones_are_refused():
    model, optimizer = start(lambda model: model, 0)
    loss_of(model, 0).backward()
    before = [tensor.clone() for parameter in model.parameters() for tensor in (parameter, parameter.grad)]
    state = moedist.TrainingState(model, optimizer)
    with pytest.raises(ValueError, match="version 2"):
        state.load_state_dict(state.state_dict() | {"version": 2})
    assert all_same([tensor for parameter in model.parameters() for tensor in (parameter, parameter.grad)], before)
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3
    with pytest.raises(ValueError, match="Module and an Optimizer"):
        moedist.TrainingState(optimizer, model)
