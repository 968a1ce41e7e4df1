"""Gradients that are summed over the ranks, or divided by another number than theirs, against one process."""

import gc
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moedist
from moedist import BalanceConfig
from tests.parallel.problems import gradients, grid, loss_of, make_model, worst
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, GPU

BALANCE = BalanceConfig(sequence_aux_loss=0.1, global_aux_loss=0.1, z_loss=0.01)
BACKEND = "inductor" if GPU else "aot_eager"


def model_with(adapters=False):
    model = make_model(balance=BALANCE)[:1]
    if adapters:
        moedist.add_adapters(model, rank=4)
        for name, parameter in model.named_parameters():
            if name.endswith("lora_B"):
                torch.nn.init.normal_(parameter, std=0.1)
        model[0].moe.gate.requires_grad_()
    return model


def dividing(model, factor):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(factor)
            module.set_force_sum_reduction_for_comms(True)
    return model


def fsdp(model, mesh, divisor, factor=1.0, compiled=False):
    moedist.shard_experts(model, mesh, divisor)
    if compiled:
        model[0].moe.compile(backend=BACKEND, fullgraph=True)
    return dividing(fully_shard(model, mesh=mesh, ignored_params=set(moedist.expert_parameters(model))), factor)


def fsdp_with_experts(model, world, divisor, meanwhile=None):
    mesh = grid()
    moedist.shard_experts(model, mesh["experts"], divisor)
    if meanwhile:
        meanwhile()
    fully_shard(model[0].moe.experts, mesh=mesh["replicas"])
    return dividing(fully_shard(model, mesh=world), 1.0)


def sum_hook(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def ddp(model, mesh, divisor, hook=sum_hook):
    moedist.shard_experts(model, mesh, divisor)
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, hook)
    return model


def step(model, scale=1.0, micro_batches=1):
    with moedist.accumulate(model, micro_batches) if micro_batches > 1 else nullcontext():
        for number in range(micro_batches):
            (loss_of(model, number) * scale / micro_batches).backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    return gradients(model)


def after_a_collection(world):
    """Two modules of FSDP's are freed between `shard_experts` and two further calls of `fully_shard`."""
    gc.collect()
    old = [fully_shard(torch.nn.Linear(4, 4, device=BEST_DEVICE), mesh=world) for _ in range(2)]
    return step(fsdp_with_experts(model_with(), world, 1, lambda: (old.clear(), gc.collect())), 1 / 4)


def summed(world):
    wraps = [
        (partial(fsdp, mesh=world, divisor=1), 1 / 4),
        (partial(fsdp, mesh=grid(), divisor=1), 1 / 4),  # HSDP
        (partial(fsdp, mesh=world, divisor=2.5, factor=2.5), 2.5 / 4),
        (partial(fsdp_with_experts, world=world, divisor=1), 1 / 4),
        (partial(ddp, mesh=grid(), divisor=1), 1 / 4),
    ]
    return {
        "plain": [*(step(wrap(model_with()), scale) for wrap, scale in wraps), after_a_collection(world)],
        "accumulated": [step(wrap(model_with()), scale, 2) for wrap, scale in wraps[-2:]],
        "adapters": [step(wrap(model_with(adapters=True)), scale) for wrap, scale in wraps[-2:]],
    }


@pytest.mark.slow
def test_summed_gradients_and_their_balancing_losses_are_those_of_one_process():
    want = {"plain": step(model_with()), "accumulated": step(model_with(), 1, 2), "adapters": step(model_with(True))}
    for got in on_ranks(4, summed):
        assert {name: [worst(run, want[name]) < 1e-5 for run in runs] for name, runs in got.items()} == {
            "plain": [True] * 6,
            "accumulated": [True] * 2,
            "adapters": [True] * 2,
        }


def in_one_graph(world):
    model = fsdp(model_with(), world, 1, compiled=True)
    got = step(model, 1 / 2)
    with pytest.raises(ValueError, match="gradient_divisor=2"):
        step(dividing(model, 2.0))
    return got


@pytest.mark.slow
def test_a_compiled_graph_takes_the_divisor_and_the_step_refuses_another():
    assert all(worst(got, step(model_with())) < 1e-5 for got in on_ranks(2, in_one_graph))


def converted(sharding=None):
    from tests.hf.models import tiny

    model = tiny("qwen3_moe").to(BEST_DEVICE)
    moedist.hf.convert(model, "bf16")
    tokens = torch.randint(32, (2, 9), generator=torch.Generator().manual_seed(0)).to(BEST_DEVICE)
    if sharding is not None:
        model, tokens = sharding(model), tokens[dist.get_rank(), None]
    (model(tokens, labels=tokens).loss * len(tokens) / 2).backward()
    return gradients(model)


def converted_and_summed(world):
    with pytest.raises(ValueError, match="gradient_divisor=1"):
        converted(partial(fsdp, mesh=world, divisor=None))
    return converted(partial(fsdp, mesh=world, divisor=1))


@pytest.mark.slow
def test_a_converted_model_s_gradients_are_summed_too():
    pytest.importorskip("transformers")
    want = converted()
    assert all(worst(got, want) < 1e-5 for got in on_ranks(2, converted_and_summed))


def disagreements(world):
    for model, message in (
        (fsdp(model_with(), world, None), "FSDP divides the sum of 4 ranks' gradients by 1, .* gradient_divisor=1$"),
        (fsdp(model_with(), grid(), 1, 4.0), "by 4, and the experts' are divided by 1; .* gradient_divisor=4$"),
        (fsdp_with_experts(model_with(), world, None), "by 2, and then by 1 in their own .* gradient_divisor=1$"),
        (ddp(model_with(), world, 1, allreduce_hook), "DDP divides .* by 4, .* gradient_divisor=4$"),
    ):
        with torch.no_grad():
            loss_of(model, 0)
        with pytest.raises(ValueError, match=message):
            loss_of(model, 0)

    step(model := fsdp(model_with(), world, None, 4.0))
    with pytest.raises(ValueError, match="gradient_divisor=84"):  # as a count of tokens would change it
        loss_of(dividing(model, 84.0), 0)
    with pytest.warns(UserWarning, match="gradient_divisor=4 for a mean or 1 for a sum"):
        step(ddp(model_with(), world, None))

    model = model_with()
    for bad in (0, -1, math.inf, math.nan, True, "1", dist.get_rank() + 1):
        with pytest.raises(ValueError, match="gradient_divisor"):
            moedist.shard_experts(model, world, gradient_divisor=bad)
    return all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())


@pytest.mark.slow
def test_a_wrapper_that_divides_otherwise_is_refused_with_the_divisor_that_would_work():
    assert all(on_ranks(4, disagreements))
