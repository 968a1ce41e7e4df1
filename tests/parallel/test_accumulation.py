"""`accumulate` on several ranks, under DDP and FSDP2, against plain accumulation."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import BalanceConfig, ExchangeConfig
from tests.parallel.problems import NEAREST, gradients, grid, local, make_model, worst
from tests.parallel.test_wrappers import ddp, ddp_around_wrappers, fsdp, fsdp_alone, fsdp_with_experts
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same

ROUNDING, E4M3 = 2e-6, 0.01


def loss_of(forward, number, tokens=2):
    """The last rank has no tokens in the second micro-batch. Few tokens are held, and many are summed at once."""
    rank = dist.get_rank()
    count = 0 if number == 1 and rank == dist.get_world_size() - 1 else tokens
    x = torch.randn(count, 64, generator=torch.Generator().manual_seed(10 * number + rank))
    return forward(x.to(BEST_DEVICE).requires_grad_()).float().square().sum() / 100


def in_turn(model, count=3, tokens=2):
    for number in range(count):
        loss_of(model, number, tokens).backward()


def error_of(setup, run=in_turn, steps=1, **changes):
    """How far this rank's gradients are from plain accumulation's, at worst. A second step starts from zeros."""
    runs = []
    for accumulating in (True, False):
        model = setup(make_model(**changes))
        moedist.set_balance_scale(model, 1 / 3)
        runs.append([])
        for _ in range(steps):
            with moedist.accumulate(model, 3) if accumulating else nullcontext():
                run(model)
            runs[-1] += [local(each.grad).clone() for each in model.parameters() if each.requires_grad]
            model.zero_grad(set_to_none=False)
    return worst(*runs)


def _sums(world):
    mesh = grid() if world.size() == 4 else world
    setups = {
        "ddp": lambda model: ddp(model, world, mesh),
        "ddp alone": DistributedDataParallel,
        "bucket views": lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True, find_unused_parameters=True),
        "fsdp": lambda model: fsdp(model, world, mesh),
        "fsdp alone": lambda model: fsdp_alone(model, world, None),
    }
    if world.size() == 4:
        setups["fsdp with experts"] = lambda model: fsdp_with_experts(model, world, mesh)
    errors = {name: error_of(setup, steps=2 if world.size() == 2 else 1) / ROUNDING for name, setup in setups.items()}
    for name in ("ddp", "fsdp"):
        errors[f"{name}, nvfp4"] = error_of(setups[name], recipe=NEAREST) / E4M3
    errors["many tokens"] = error_of(setups["ddp"], lambda model: in_turn(model, tokens=60), recipe=NEAREST) / E4M3
    errors["chunks"] = error_of(setups["ddp"], recipe=NEAREST, exchange=ExchangeConfig(chunks=2)) / E4M3
    errors["more"] = error_of(setups["ddp"], lambda model: in_turn(model, 5)) / ROUNDING
    if world.size() == 2:
        errors |= {name: error / ROUNDING for name, error in _variants(world).items()}
        _refusals(world)
        _pipeline(world)
    if world.size() == 4:
        _reductions(world, mesh)
    return errors


def _variants(world):
    def checkpointed(setup, reentrant):
        def wrap(model):
            for block in model:
                block.forward = lambda x, forward=block.forward: checkpoint(forward, x, use_reentrant=reentrant)
            return setup(model, world, world)

        return wrap

    def two_forwards(model):
        for number in range(3):
            (loss_of(model, number) + loss_of(model, number + 3)).backward()

    def all_forwards_first(model):
        for loss in reversed([loss_of(model, number) for number in range(3)]):
            loss.backward()

    def skipping(model):
        """The ranks skip a layer in different micro-batches, one of them in the last."""
        for number in range(3):
            skips = number == 2 * dist.get_rank()
            with mock.patch.object(model.module[1], "forward", lambda x: x) if skips else nullcontext():
                loss_of(model, number).backward()

    def naming_inputs(model):
        for number in range(3):
            loss_of(model, number).backward(inputs=list(model.parameters()))

    def boxed(model):
        model.register_forward_hook(lambda *args: SimpleNamespace(y=args[2]))
        return DistributedDataParallel(model)

    def without_fsdp_s_sync(model):
        for number in range(3):
            model.set_requires_gradient_sync(number == 2)
            loss_of(model, number).backward()

    def mixed(model):
        return fsdp_alone(model, world, None, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def sharded(model):
        moedist.shard_experts(model, world)
        return model

    def frozen(model):
        for block in model:
            block.moe.experts.requires_grad_(False)
            block.moe.shared_experts.requires_grad_(False)
        return DistributedDataParallel(model)

    return {
        **{
            f"{each.__name__}, {kind}": error_of(checkpointed(each, kind))
            for each in (ddp, fsdp)
            for kind in (False, True)
        },
        "two forwards": error_of(lambda model: ddp(model, world, world), two_forwards),
        "out of order": error_of(lambda model: fsdp(model, world, world), all_forwards_first),
        "skipping": error_of(lambda model: DistributedDataParallel(model, find_unused_parameters=True), skipping),
        "compiled inside": error_of(lambda model: ddp_around_wrappers(model, world, world)),
        "compiled outside": error_of(lambda model: torch.compile(ddp(model, world, world), backend="eager")),
        "fewer": error_of(
            sharded, lambda model: in_turn(model, 2), shared_intermediate_size=0, shared_expert_gate=False
        ),
        "inputs": error_of(DistributedDataParallel, naming_inputs),
        "an output of any class": error_of(boxed, lambda model: in_turn(lambda x: model(x).y)),
        "static graph": error_of(lambda model: DistributedDataParallel(model, static_graph=True)),
        "FSDP's own sums": error_of(mixed, without_fsdp_s_sync),
        "frozen experts": error_of(frozen),
    }


def _refusals(world):
    """Each of these would leave a gradient unreduced or rounded."""
    model = ddp(make_model(), world, world)
    with pytest.raises(RuntimeError, match="told of 3 micro-batches, and saw 2"), moedist.accumulate(model, 3):
        in_turn(model, 2)
    model.zero_grad()
    with pytest.raises(RuntimeError, match="before the next forward"), moedist.accumulate(model, 2):
        for loss in [loss_of(model, number) for number in range(2)]:
            loss.backward()
    model = fsdp_alone(make_model(), world, None, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with pytest.raises(RuntimeError, match=r"0\.moe\.experts had 2 backwards"), moedist.accumulate(model, 3):
        in_turn(model, 2)
    with pytest.raises(RuntimeError, match="ended with an error"):
        moedist.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(ValueError, match="reduce_dtype"), moedist.accumulate(model, 3, grad_dtype=torch.float32):
        pass
    model = DistributedDataParallel(make_model())
    with pytest.raises(ValueError, match="DDP reduces"), moedist.accumulate(model, 3, grad_dtype=torch.bfloat16):
        pass
    with pytest.raises(RuntimeError, match="outermost module"), moedist.accumulate(model.module, 3):
        in_turn(model)


def _pipeline(world):
    runs = []
    for accumulating in (True, False):
        block, x = make_model(balance=BalanceConfig())[dist.get_rank()], torch.randn(8, 64).to(BEST_DEVICE)
        schedule = Schedule1F1B(PipelineStage(block, dist.get_rank(), 2, BEST_DEVICE), 4, torch.nn.functional.mse_loss)
        with moedist.accumulate(block, 4) if accumulating else nullcontext():
            schedule.step(x) if dist.get_rank() == 0 else schedule.step(target=x)
        runs.append(gradients(block))
    assert worst(*runs) < ROUNDING


def _reductions(world, mesh):
    """DDP and the replicas reduce once, and bf16 shards get their sum in float32."""
    model, buckets = ddp(make_model(), world, mesh), []
    model.register_comm_hook(None, lambda state, bucket: buckets.append(0) or allreduce_hook(state, bucket))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce, moedist.accumulate(model, 3):
        in_turn(model, 2)
        assert reduce.call_count == 0
        loss_of(model, 2).backward()
    assert reduce.call_count == len(buckets) + len(list(moedist.expert_parameters(model)))

    moedist.shard_experts(model := make_model(shared_intermediate_size=0, shared_expert_gate=False), mesh)
    with pytest.raises(RuntimeError, match="missed the reduction"), moedist.accumulate(model, 3):
        in_turn(model, 2)

    moedist.shard_experts(model := make_model().bfloat16(), mesh)
    with moedist.accumulate(model, 3, grad_dtype=torch.float32):
        in_turn(lambda x: model(x.bfloat16()))
    sums = [local(parameter.grad) for parameter in moedist.expert_parameters(model)]
    assert not any(all_same([total], [total.bfloat16().float()]) for total in sums)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_sums_are_those_of_plain_accumulation(count):
    for errors in on_ranks(count, _sums):
        assert {name: error for name, error in errors.items() if not error < 1} == {}
