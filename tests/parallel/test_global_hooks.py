"""The hooks that moedist puts on the whole process, and the replicas' sum in a backward with `inputs`."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moedist
from tests.parallel.problems import gradients, grid, loss_of, make_model, whole, worst
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same


def fail(*_):
    raise torch.OutOfMemoryError


def interrupted_steps(mesh):
    runs = []
    for interrupted in (True, False):
        moedist.shard_experts(model := make_model()[:1], mesh)
        model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), 1.0, 0.9, foreach=True)
        schedule, groups = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), optimizer.param_groups
        loss_of(model, 0).backward()
        for _ in range(2):
            if interrupted:
                with pytest.raises(torch.OutOfMemoryError):
                    optimizer.step(fail)
                assert optimizer.param_groups is groups and len(optimizer.state_dict()["param_groups"]) == 1
            optimizer.step()
            schedule.step()
        runs.append([whole(parameter).detach().clone() for parameter in model.parameters()])
    assert all_same(*runs) and optimizer.param_groups[0]["lr"] == 0.25

    optimizer.register_step_pre_hook(lambda *_: groups[0].update(lr=0))  # it comes after ours, and still counts
    optimizer.register_step_post_hook(lambda _, args, __: args[0].state)
    optimizer.step()
    assert all_same([whole(parameter) for parameter in model.parameters()], runs[1])


def other_models(mesh):
    """They have DTensors, or experts, but no sharded experts."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(BEST_DEVICE)
    fully_shard(model[0], mesh=mesh)
    optimizer, seen = torch.optim.SGD(model.parameters(), 1.0, foreach=False), []
    optimizer.register_step_post_hook(lambda _, args, __: seen.extend(args))
    loss_of(model, 0).backward()
    optimizer.step()
    assert seen == [optimizer] and not optimizer._optimizer_step_pre_hooks
    wrapper = DistributedDataParallel(make_model())
    assert not wrapper._forward_pre_hooks and not wrapper.parameters_to_ignore


def backwards_with_inputs(_):
    runs = []
    for named in (False, True):
        moedist.shard_experts(model := make_model()[:1], grid())
        inputs = list(model.parameters()) if named else None
        with moedist.no_sync(model):
            loss_of(model, 0).backward(inputs=inputs)
        loss_of(model, 1).backward(inputs=inputs)
        moedist.clip_grad_norm_(model.parameters(), float("inf"))  # which refuses what is not reduced
        runs.append(gradients(model))
    assert all_same(*runs)
    return [whole(parameter.grad) for parameter in moedist.expert_parameters(model)]


def all_hooks(mesh):
    interrupted_steps(mesh)
    other_models(mesh)


def test_an_exception_in_a_step_changes_nothing_and_other_models_are_left_alone():
    on_ranks(2, all_hooks)


def test_a_last_backward_with_inputs_reduces_over_the_replicas():
    model = make_model()[:1]
    (loss_of(model, 0) + loss_of(model, 1)).backward()
    want = [parameter.grad for parameter in moedist.expert_parameters(model)]
    assert all(worst(got, want) < 1e-5 for got in on_ranks(2, backwards_with_inputs))


def test_reused_weights_are_made_anew_after_a_step_that_raised_halfway():
    class Halfway(torch.optim.SGD):
        def step(self):
            model[0].moe.experts.down_proj.data.mul_(2)  # as a fused kernel does, it leaves the version
            fail()

    model = make_model()[:1]
    with moedist.reuse_weights(model):
        loss_of(model, 0)
        with pytest.raises(torch.OutOfMemoryError):
            Halfway(model.parameters()).step()
        got = loss_of(model, 0)
    assert all_same([got], [loss_of(model, 0)])
