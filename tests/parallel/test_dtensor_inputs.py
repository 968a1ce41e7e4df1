"""A layer that is given DTensors, in any placements, against one process."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import moedist
from moedist import BalanceConfig
from moedist.router import Routing, route
from tests.parallel.problems import FULL, NEAREST, gradients, grid, whole, worst
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same

LOSSES = {"aux_loss": 0.1, "sequence_aux_loss": 0.1, "global_aux_loss": 0.1, "z_loss": 0.01}
CONFIG = replace(FULL, balance=BalanceConfig(**LOSSES, capacity_factor=1.0))
SHAPE = (3, 7)  # neither divides evenly
PLACEMENTS = [
    (Replicate(), Replicate()),
    (Shard(1), Shard(1)),  # context and sequence parallelism
    (Shard(1), Replicate()),  # context and tensor parallelism
    (Shard(0), Shard(1)),
    (Shard(0), Shard(0)),  # which leaves a rank without tokens
    (Shard(1), Shard(2)),
    (Partial(), Shard(0)),
]


def problem(shape=SHAPE, config=CONFIG):
    torch.manual_seed(0)
    layer, (x, dy), mask = moedist.MoE(config), torch.randn(2, *shape, 64), torch.rand(shape) < 0.8
    return [each.to(BEST_DEVICE) for each in (layer, x, dy, mask)]


def placed(tensor, mesh, placements):
    if placements[0].is_partial():
        local = placed(tensor / 2, mesh, (Replicate(), *placements[1:])).to_local()
        return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def results(layer, x, dy, *others, **options):
    y = layer(x.requires_grad_(), *others, **options)
    if isinstance(x, DTensor):
        assert y.placements == tuple(Replicate() if each.is_partial() else each for each in x.placements)
    (whole(y) * dy).sum().backward()
    return [whole(y).detach(), whole(x.grad), *gradients(layer)]


def with_stats(layer, *args, **options):
    got = results(layer, *args, **options)
    (stats,) = moedist.balance_stats(layer, over_ranks=True).values()
    return [*got, stats.tokens_per_expert, stats.dropped_per_expert, *stats.losses.values()]


def in_all_placements(world):
    mesh, runs = grid(), []
    for number, placements in enumerate(PLACEMENTS):
        layer, x, dy, mask = problem()
        moedist.shard_experts(layer, mesh if number % 2 else world)
        if number < 5:  # the whole mask, this rank's, and a DTensor in turn
            mask = [mask, placed(mask, mesh, placements).to_local(), placed(mask, mesh, PLACEMENTS[3])][number % 3]
        runs.append(with_stats(layer, placed(x, mesh, placements), dy, mask))

    for sharded in (True, False):  # parameters that are replicated DTensors on one of the mesh's dimensions
        layer, x, dy, mask = problem()
        if sharded:
            moedist.shard_experts(layer, world)
        for module in layer.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if not isinstance(parameter, DTensor):
                    setattr(module, name, nn.Parameter(distribute_tensor(parameter.detach(), mesh["experts"])))
        runs.append(with_stats(layer, placed(x, mesh, PLACEMENTS[1]), dy, mask))
    return runs


@pytest.mark.slow
def test_outputs_gradients_losses_capacity_and_counts_are_those_of_the_whole_batch():
    want = with_stats(*problem())
    assert want[-5].any()  # tokens are dropped
    for runs in on_ranks(4, in_all_placements):
        assert [worst(got, want) < 1e-5 for got in runs] == [True] * 9


def context_parallel(world):
    """Two batches, each along two ranks, under a DDP or FSDP of all four."""
    mesh, runs = grid(), []
    for wrapper in ("ddp", "fsdp", "fsdp of the experts"):
        layer, x, dy, mask = problem((2, *SHAPE), replace(CONFIG, balance=replace(CONFIG.balance, global_aux_loss=0)))
        x, dy, mask = (each[mesh.get_local_rank(0)] for each in (x, dy, mask))
        moedist.shard_experts(layer, mesh["replicas"] if wrapper == "fsdp of the experts" else world)
        if wrapper == "ddp":
            layer = DistributedDataParallel(layer)
        elif wrapper == "fsdp":
            fully_shard(layer, mesh=world, ignored_params=set(moedist.expert_parameters(layer)))
        else:
            fully_shard(layer.experts, mesh=mesh["experts"])
            fully_shard(layer, mesh=world)
        runs.append(results(layer, placed(x, mesh["experts"], [Shard(1)]), dy, mask)[2:])
    return runs


@pytest.mark.slow
def test_context_parallel_ranks_may_be_among_those_that_ddp_or_fsdp_averages_over():
    layer, x, dy, mask = problem((2, *SHAPE), replace(CONFIG, balance=replace(CONFIG.balance, global_aux_loss=0)))
    for each in zip(x, dy, mask, strict=True):
        want = [grad / 2 for grad in results(layer, *each)[2:]]
    for runs in on_ranks(4, context_parallel):
        assert [worst(got, want) < 1e-5 for got in runs] == [True] * 3


def sent(world):
    layer, x, _, _ = problem((4, 16), replace(FULL, recipe=NEAREST))
    moedist.shard_experts(layer, world)
    counts = []
    for tokens in (x.chunk(2)[dist.get_rank()], placed(x, world, [Replicate()]), x):
        before = moedist.comm.bytes_sent()
        y = whole(layer(tokens.clone().requires_grad_()))
        y.sum().backward()
        counts.append(moedist.comm.bytes_sent() - before)
    with torch.inference_mode():
        return counts, y.detach(), whole(layer(placed(x, world, [Replicate()])))


def test_a_replicated_token_is_sent_once():
    runs = on_ranks(2, sent)
    halves, replicated, plain = (sum(counts) for counts in zip(*(run[0] for run in runs), strict=True))
    assert replicated == halves == pytest.approx(plain / 2, rel=0.1)
    assert all(worst([one], [other]) < 1e-6 for _, one, other in runs)


def recorded_and_replayed(world=None):
    def given(tensor):
        return tensor.clone() if world is None else placed(tensor, world, [Shard(1)])

    layer, x, dy, mask = problem()
    if world is not None:
        moedist.shard_experts(layer, world)
    with moedist.record_routing(layer) as bitmaps:
        layer(given(dy))
    with moedist.replay_routing(layer, bitmaps):
        got = results(layer, given(x), dy, mask)
    for bitmap in (bitmaps[""], bitmaps[""].flatten(0, 1), given(bitmaps[""])):
        got += results(layer, given(x), dy, replay=bitmap)
    return bitmaps[""], got


def test_routing_is_recorded_and_replayed_for_the_whole_batch():
    bitmap, want = recorded_and_replayed()
    for recorded, got in on_ranks(2, recorded_and_replayed):
        assert all_same([recorded], [bitmap.cpu()]) and worst(got, want) < 1e-5


def own_routing(world=None):
    got = []
    for placement, frozen in ((Replicate(), False), (Shard(1), False), (Shard(1), True)):
        layer, x, dy, _ = problem()
        if frozen:
            moedist.add_adapters(moedist.freeze(layer), rank=4)
        weights, index = torch.rand(*SHAPE, 12).to(BEST_DEVICE).topk(3)
        if world is not None:
            moedist.shard_experts(layer, world)
            x, weights = (placed(each, world, [placement]) for each in (x, weights))
        got += [*results(layer.experts, x, dy, index, weights.requires_grad_()), whole(weights.grad)]
        routing = Routing.from_indices(index.flatten(0, 1), whole(weights).detach().flatten(0, 1), 12)
        got += [whole(layer.experts(x, routing)).detach(), whole(layer(x)).detach()]
    return got


def test_experts_take_dtensors_with_a_caller_s_own_routing_also_when_frozen():
    want = own_routing()
    assert all(worst(got, want) < 1e-5 for got in on_ranks(2, own_routing))


class OwnGate(nn.Linear):
    def forward(self, x, mask, replay):
        return route(super().forward(x), 3, replay=replay)


def own_gate(world=None):
    layer, x, dy, _ = problem()
    layer.gate = OwnGate(64, 12).to(BEST_DEVICE)
    if world is not None:
        moedist.shard_experts(layer, world)
        x = placed(x, world, [Replicate()])
        with pytest.raises(ValueError, match="need moedist's own gate"), moedist.record_routing(layer):
            layer(x)
    return with_stats(layer, x, dy)


def test_a_user_s_own_gate_has_its_gradient_summed_and_its_tokens_counted_once():
    assert all(worst(got, own_gate()) < 1e-5 for got in on_ranks(2, own_gate))


def bad_inputs(world):
    mesh = grid()
    layer, x, dy, mask = problem()
    tokens = placed(x, mesh["experts"], [Shard(1)])
    for bad, message in ((mask[:2], r"mask has the shape \(2, 7\)"), (placed(mask, world, [Shard(0)]), "be on x's")):
        with pytest.raises(ValueError, match=message):
            layer(tokens, bad)
    with pytest.raises(ValueError, match="hidden_size=64"):
        layer(placed(x[..., :32], world, [Shard(1)]))
    with pytest.raises(ValueError, match=r"weights has the shape .* if it needs no gradient"):
        layer.experts(tokens, mask[..., None].long(), dy[..., :1].requires_grad_())
    with pytest.raises(ValueError, match="x of a gate is a DTensor"):
        layer.gate(tokens)
    weight, layer.gate.weight = layer.gate.weight, nn.Parameter(distribute_tensor(layer.gate.weight.detach(), world))
    with pytest.raises(ValueError, match="the weight of a gate is a DTensor"):
        layer(x)
    with pytest.raises(ValueError, match=r"weight is a DTensor on the ranks \[0, 1, 2, 3\]"):
        layer(tokens)
    layer.gate.weight = weight
    assert layer.gate.balancer.split is None and all(type(each) is nn.Parameter for each in layer.parameters())
    for gate in (checkpoint_wrapper(problem()[0].gate), fully_shard(layer.gate, mesh=mesh["experts"])):
        layer.gate = gate
        with pytest.raises(ValueError, match="the gate has a fully_shard or a checkpoint of its own"):
            layer(tokens)


def test_bad_inputs_are_refused():
    on_ranks(4, bad_inputs)
