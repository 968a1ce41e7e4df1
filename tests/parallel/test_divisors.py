"""Gradients that are summed over the ranks, or divided by another number than theirs."""

from torch.distributed.fsdp import FSDPModule, fully_shard

import moedist
from moedist import BalanceConfig
from tests.parallel.problems import gradients, loss_of, make_model, worst
from tests.ranks import on_ranks


def summed(world):
    model = make_model(balance=BalanceConfig())
    moedist.shard_experts(model, world, gradient_divisor=1)
    fully_shard(model, mesh=world, ignored_params=set(moedist.expert_parameters(model)))
    assert isinstance(model, FSDPModule)
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    (loss_of(model, 0) / 2).backward()
    return gradients(model)


def test_summed_gradients_are_those_of_one_process():
    loss_of(model := make_model(balance=BalanceConfig()), 0).backward()
    assert all(worst(got, gradients(model)) < 1e-5 for got in on_ranks(2, summed))
