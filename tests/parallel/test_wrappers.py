"""Sharded experts under DDP and FSDP2, against one process."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import moedist
from moedist.experts.divisor import COMPILED_GROUPS
from tests.parallel.problems import NEAREST, gradients, grid, loss_of, make_model, whole, worst
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same


def ddp(model, world, mesh):
    moedist.shard_experts(model, mesh)
    return DistributedDataParallel(model)


def ddp_around_wrappers(model, world, mesh):
    for block in model:
        moedist.shard_experts(block.moe, mesh)
    return DistributedDataParallel(torch.compile(torch.nn.Sequential(copy.deepcopy(model)), backend="eager"))


def fsdp(model, world, mesh, **options):
    moedist.shard_experts(model, mesh)
    for module in (*model, model):
        fully_shard(module, mesh=world, ignored_params=set(moedist.expert_parameters(model)), **options)
    return model


def fsdp_with_experts(model, world, mesh, **options):
    moedist.shard_experts(model, mesh["experts"])
    for block in model:
        fully_shard(block.moe.experts, mesh=mesh["replicas"], **options)
        fully_shard(block, mesh=world, **options)
    return fully_shard(model, mesh=world, **options)


def fsdp_alone(model, world, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=world, **options)
    return model


def setups(world):
    mesh = grid()
    yield from (partial(wrap, world=world, mesh=each) for wrap in (ddp, fsdp) for each in (world, mesh))
    yield partial(fsdp_with_experts, world=world, mesh=mesh)
    yield partial(ddp, world=world, mesh=grid(4))
    yield partial(fsdp_alone, world=world, mesh=None)


@contextmanager
def accumulating(model):
    if not isinstance(model, FSDPModule):
        with model.no_sync():
            yield
        return
    model.set_requires_gradient_sync(False)
    with moedist.no_sync(model):
        yield
    model.set_requires_gradient_sync(True)


def trained(model, **kind):
    """Two steps of three micro-batches: each step's norm and clipped gradients, then the state."""
    optimizer, out = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4, **kind), []
    moedist.set_balance_scale(model, 1 / 3)
    for step in range(2):
        with moedist.reuse_weights(model):
            for number in range(3):
                with accumulating(model) if number < 2 and dist.is_initialized() else nullcontext():
                    (loss_of(model, 3 * step + number) / 3).backward()
        clip = moedist.clip_grad_norm_ if dist.is_initialized() else torch.nn.utils.clip_grad_norm_
        out += [clip(model.parameters(), 0.01), *gradients(model)]
        optimizer.step()
        model.zero_grad(set_to_none=False)
        moedist.update_balance(model)
        assert len(optimizer.param_groups) == 1
    return out + [whole(tensor) for tensor in model.state_dict().values()]


def all_trained(world):
    runs = [trained(setup(make_model()), **{kind: True}) for setup in setups(world) for kind in ("foreach", "fused")]
    unlike = make_model(dist.get_rank())  # the first rank's values must win
    return [*runs, trained(ddp_around_wrappers(unlike, world, grid()))]


@pytest.mark.slow
def test_accumulating_clipping_and_stepping_one_group_give_the_numbers_of_one_process():
    want = trained(make_model())
    assert want[0] > 0.01
    for runs in on_ranks(4, all_trained):
        assert [worst(got, want) < 1e-4 for got in runs] == [True] * 15


def variant(name):
    model = make_model(exchange=moedist.ExchangeConfig(chunks=2) if name == "reentrant" else moedist.ExchangeConfig())
    for block in model:
        if name == "frozen":
            block.moe.experts.requires_grad_(False)
        else:
            kind = CheckpointImpl.REENTRANT if name == "reentrant" else CheckpointImpl.NO_REENTRANT
            block.moe = checkpoint_wrapper(block.moe, kind)
    return model


def stepped(model):
    loss_of(model, 0).backward()
    loads = [stats.tokens_per_expert for stats in moedist.balance_stats(model, over_ranks=True).values()]
    return gradients(model) + loads


def all_variants(world):
    each = list(setups(world))
    return {name: [stepped(setup(variant(name))) for setup in each] for name in ("reentrant", "plain", "frozen")}


@pytest.mark.slow
def test_activation_checkpointing_and_frozen_experts():
    for got in on_ranks(4, all_variants):
        for name, runs in got.items():
            want = stepped(variant(name))
            assert [worst(run, want) < 1e-5 for run in runs] == [True] * 7, name


def mixed_precision(world):
    mesh, runs = grid(), []
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for recipe in ("bf16", NEAREST):
        for wrap in (fsdp_alone, fsdp, fsdp_with_experts):
            model = wrap(make_model(recipe=recipe).bfloat16().float()[:1], world, mesh, mp_policy=policy)
            runs.append(stepped(model))
        with torch.autocast(BEST_DEVICE.type, torch.bfloat16):
            runs.append(stepped(ddp(make_model(recipe=recipe)[:1], world, mesh)))
    return runs


@pytest.mark.slow
def test_mixed_precision_gives_float32_gradients_that_agree():
    wanted = []
    for recipe in ("bf16", NEAREST):
        model = make_model(recipe=recipe).bfloat16()[:1]
        model.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        wanted += [stepped(model)] * 3
        with torch.autocast(BEST_DEVICE.type, torch.bfloat16):
            wanted.append(stepped(make_model(recipe=recipe)[:1]))
    for runs in on_ranks(4, mixed_precision):
        for got, want in zip(runs, wanted, strict=True):
            assert all(grad.dtype == torch.float32 for grad in got[:-1])
            assert worst(got, want) < 2**-7  # both sides round each gradient to bf16, and ours each rank's too


def counted_reductions(world):
    mesh, counts = grid(), []
    for model in (ddp(make_model(), world, mesh), fsdp(make_model(), world, mesh)):
        for _ in range(2):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
                for deferring in (accumulating(model), moedist.no_sync(model)):
                    with deferring:
                        loss_of(model, 0).backward()
                before = spy.call_count
                assert all(p.grad.placements[0].is_partial() for p in moedist.expert_parameters(model))
                with pytest.raises(ValueError, match="outside no_sync"):
                    moedist.clip_grad_norm_(model.parameters(), 1)
                loss_of(model, 1).backward()
            counts.append((before, sum(call.kwargs.get("group") is mesh.get_group(0) for call in spy.call_args_list)))
            model.zero_grad(set_to_none=False)
    return counts


@pytest.mark.slow
def test_replicas_reduce_each_gradient_once_a_step():
    assert on_ranks(4, counted_reductions) == [[(0, 8)] * 4] * 4


def around_a_deferred_gradient(world):
    model = ddp(make_model(), world, grid())
    weight, seen = model.module[0].moe.experts.down_proj, []
    with moedist.no_sync(torch.compile(model, backend="eager")):
        loss_of(model, 0).backward()
    (alone,) = torch.autograd.grad(loss_of(model.module, 0), weight)
    assert weight.grad.placements[0].is_partial() and all_same([whole(weight.grad)], [whole(alone)])
    loss_of(model, 0).backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: seen.append(len(optimizer.param_groups)))
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    for _ in range(3):
        optimizer.step()
    return seen, optimizer.param_groups[0]["lr"], list(moedist.balance_stats(torch.nn.ModuleDict({"net": model})))


def test_autograd_grad_spares_a_deferred_gradient_and_hooks_see_the_caller_s_groups():
    assert on_ranks(2, around_a_deferred_gradient) == [([1, 1, 1], 0.125, ["net.0.moe", "net.1.moe"])] * 2


def from_meta(world):
    def build(wrap):
        with torch.device("meta"):
            model = make_model(device="meta")
        model = wrap(model).to_empty(device=BEST_DEVICE)
        held = sum(p.to_local().untyped_storage().nbytes() for p in moedist.expert_parameters(model))
        torch.manual_seed(0)
        for module in model.modules():
            if hasattr(module, "reset_parameters") and not isinstance(module, torch.nn.Linear):
                module.reset_parameters()
        return held, [whole(tensor) for block in model for tensor in block.moe.state_dict().values()]

    def sharded(model, mesh):
        moedist.shard_experts(model, mesh)
        return model

    mesh = grid()
    wraps = [partial(sharded, mesh=each) for each in (world, mesh)]
    return [build(wrap) for wrap in (*wraps, partial(fsdp_with_experts, world=world, mesh=mesh))]


def test_from_the_meta_device_a_rank_holds_its_share_of_the_model_that_the_seed_gives():
    config = make_model()[0].moe.config
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(moedist.MoE(config, BEST_DEVICE) for _ in range(2)))
    size = sum(parameter.nbytes for parameter in moedist.expert_parameters(layers))
    assert len(layers[0].experts.down_proj.unique(dim=0)) == 12
    for runs in on_ranks(4, from_meta):
        assert [held for held, _ in runs] == [size // 4, size // 2, size // 4]
        assert all(all_same(state, list(layers.state_dict().values())) for _, state in runs)


def unlike_replicas(world):
    model = make_model()
    moedist.shard_experts(model, grid())
    torch.manual_seed(dist.get_rank())
    model[0].moe.experts.reset_parameters()
    DistributedDataParallel(model)
    return model[0].moe.experts.down_proj.detach().to_local()


def test_ddp_makes_replicas_alike_and_leaves_the_shards_unlike():
    shards = on_ranks(4, unlike_replicas)
    assert all_same(shards[:2], shards[2:]) and not all_same(shards[:1], shards[1:2])


def misuses(world):
    mesh = grid()
    with pytest.raises(ValueError, match=r"DDP averages over the ranks \[0, 1, 2, 3\], and the experts over \[., .\]"):
        ddp(make_model(), world, mesh["experts"])
    with pytest.raises(ValueError, match="call shard_experts first"):
        moedist.shard_experts(DistributedDataParallel(make_model()), world)
    with pytest.raises(ValueError, match="before fully_shard"):
        moedist.shard_experts(fsdp_alone(make_model(), world, None), world)
    model = make_model().requires_grad_(False)
    model[0].moe.experts.requires_grad_()
    with pytest.raises(ValueError, match="leave out DDP"):
        ddp(model, world, world)

    # FSDP is given the experts, over ranks that hold them already. It refuses that itself.
    for ours, theirs in ((world, world), (mesh, world), (mesh, mesh), (mesh, mesh["replicas"])):
        moedist.shard_experts(model := make_model(), ours)
        with pytest.raises((RuntimeError, TypeError), match=r"overlapping meshes|Invariant encountered"):
            fully_shard(model, mesh=theirs)

    stale = torch.optim.SGD((model := make_model()).parameters())
    loss_of(ddp(model, world, world), 0).backward()
    with pytest.raises(ValueError, match="from before shard_experts"):
        stale.step()

    moedist.shard_experts(model := make_model(), mesh["experts"])
    model = copy.deepcopy(model)
    fully_shard(model, mesh=world, ignored_params=set(moedist.expert_parameters(model)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = [whole(parameter).clone() for parameter in model.parameters()]
    model[0].moe.experts.down_proj.grad = torch.ones_like(model[0].moe.experts.down_proj)
    COMPILED_GROUPS.add(mesh["experts"].get_group().group_name)  # a compiled graph would leave this and a gradient
    with pytest.raises(ValueError, match="FSDP averages over 4 ranks, and the experts over 2"):
        optimizer.step()
    torch.optim.SGD([model[0].linear.weight], lr=0).step()  # it holds no experts
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    after = [whole(parameter) for parameter in model.parameters()]
    with pytest.raises(ValueError, match="FSDP averages over 4 ranks, and the experts over 2"):
        loss_of(model, 0)
    return all_same(after, before)


def test_what_would_give_other_gradients_is_refused():
    assert all(on_ranks(4, misuses))
