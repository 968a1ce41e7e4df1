"""Tensor, sequence and context parallelism around sharded experts, against one process."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import moedist
from moedist import BalanceConfig
from tests.parallel.problems import FULL, gradients, whole, worst
from tests.parallel.test_compile import BACKEND, Checkpointed
from tests.parallel.test_divisors import dividing
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, GPU, all_same

BALANCE = BalanceConfig(aux_loss=0.1, sequence_aux_loss=0.1, z_loss=0.01, bias_update_rate=0.01, capacity_factor=1.0)
SHARED = {"gate_proj": ColwiseParallel, "up_proj": ColwiseParallel, "down_proj": RowwiseParallel}


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.up, self.down, self.moe = nn.Linear(64, 32), nn.Linear(32, 64, bias=False), moedist.MoE(config)

    def forward(self, x):
        x = x + self.down(self.up(self.norm(x)).tanh())
        return x + self.moe(x)


def make_model(seed=0, **changes):
    torch.manual_seed(seed)
    return nn.Sequential(Block(replace(FULL, **{"balance": BALANCE} | changes))).to(BEST_DEVICE)


def batch(number):
    return torch.randn(3, 8, 64, generator=torch.Generator().manual_seed(number)).to(BEST_DEVICE)


def meshes():
    return init_device_mesh(BEST_DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))


def apply_plan(model, tp, layout, style=True, shared=False):
    plan = {"up": ColwiseParallel(input_layouts=layout), "down": RowwiseParallel(output_layouts=layout)}
    plan |= {"norm": SequenceParallel()} if layout == Shard(1) else {}  # whose gradients are `Partial`
    plan |= {"moe": moedist.TokenParallel(layout)} if style else {}
    plan |= {f"moe.shared_experts.{name}": kind() for name, kind in SHARED.items() if shared}
    parallelize_module(model[0], tp, plan)
    return model


def loss_of(model, number, tp, layout):
    """The ranks of `tp` share one batch and one loss."""
    x = batch(number) if layout == Replicate() else batch(number).chunk(tp.size(), 1)[tp.get_local_rank()]
    return DTensor.from_local(model(x), tp, [layout]).full_tensor().float().square().mean()


def finished(model):
    """The gradients, their norm, a clipped one, and the counts."""
    results = [*gradients(model), moedist.clip_grad_norm_(model.parameters(), 1e-3), gradients(model)[0]]
    torch.optim.AdamW(model.parameters(), foreach=True).step()
    (stats,) = moedist.balance_stats(model, over_ranks=True).values()
    return [*results, stats.tokens_per_expert, stats.dropped_per_expert, *stats.losses.values()]


def one_process(batches):
    model = make_model()
    moedist.set_balance_scale(model, 1 / batches)
    for number in range(batches):
        (model(batch(number)).square().mean() / batches).backward()
    return finished(model)


def tensor_parallel(world):
    runs = []
    for layout, shared in ((Replicate(), False), (Replicate(), True), (Shard(1), False), (Shard(1), True)):
        moedist.shard_experts(model := make_model(), world)
        loss_of(apply_plan(model, world, layout, shared=shared), 0, world, layout).backward()
        runs.append(finished(model))
    return runs


def test_tensor_parallelism_with_and_without_sequence_parallelism():
    want = one_process(1)
    assert want[-4].any()  # tokens are dropped
    for runs in on_ranks(2, tensor_parallel):
        assert [worst(got, want) < 1e-5 for got in runs] == [True] * 4


def fsdp_by_tp(world, layout, experts="all", divisor=None, seed=0, wrap=None, options=None, **plan):
    """FSDP 2 × TP 2. The experts are over all ranks, over TP's with replicas, or over TP's and then under FSDP."""
    mesh, model, options = meshes(), make_model(seed), options or {}
    moedist.shard_experts(model, {"all": world, "replicas": mesh, "fsdp": mesh["tp"]}[experts], divisor)
    apply_plan(model, mesh["tp"], layout, **plan)
    if experts == "fsdp":
        fully_shard(model[0].moe.experts, mesh=mesh["dp"], **options)
    model[0].moe = model[0].moe if wrap is None else wrap(model[0].moe)
    ignored = set() if experts == "fsdp" else set(moedist.expert_parameters(model))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh["dp"], ignored_params=ignored, **options)
    return (dividing(model, 1.0) if divisor else model), mesh


def stepped(world, layout, micro_batches=1, **options):
    model, mesh = fsdp_by_tp(world, layout, **options)
    scale = 1 / micro_batches / (2 if "divisor" in options else 1)
    with moedist.accumulate(model, micro_batches) if micro_batches > 1 else nullcontext():
        for number in range(micro_batches):
            (loss_of(model, 2 * number + mesh.get_local_rank("dp"), mesh["tp"], layout) * scale).backward()
    return finished(model)


def with_fsdp(world):
    return [
        stepped(world, Replicate()),
        stepped(world, Shard(1), shared=True),
        stepped(world, Shard(1), experts="replicas"),
        stepped(world, Shard(1), experts="fsdp"),
        stepped(world, Shard(1), divisor=1, shared=True),
        stepped(world, Replicate(), experts="fsdp", divisor=1),
        stepped(world, Replicate(), style=False),
        stepped(world, Shard(1), 2, shared=True),
    ]


@pytest.mark.slow
def test_fsdp_by_tensor_parallelism_with_experts_over_both():
    want, accumulated = one_process(2), one_process(4)
    twice = [*want[:-5], 2 * want[-5], 2 * want[-4], *want[-3:]]  # both ranks route and count plain, replicated tokens
    for runs in on_ranks(4, with_fsdp):
        wanted = zip(runs, [*[want] * 6, twice, accumulated], strict=True)
        assert [worst(*pair) < 1e-5 for pair in wanted] == [True] * 8


def compiled(layer):
    return torch.compile(nn.Sequential(layer), backend=BACKEND)


def wrapped(world):
    wraps = (
        lambda layer: checkpoint_wrapper(layer, CheckpointImpl.NO_REENTRANT),
        lambda layer: Checkpointed(layer, selective=True),
        compiled,
    )
    runs = [stepped(world, Shard(1), wrap=wrap, shared=True) for wrap in wraps]
    return [*runs, stepped(world, Replicate(), wrap=lambda layer: checkpoint_wrapper(layer, CheckpointImpl.REENTRANT))]


@pytest.mark.slow
def test_activation_checkpointing_and_compiling():
    want = one_process(2)
    for runs in on_ranks(4, wrapped):
        assert [worst(got, want) < 1e-5 for got in runs] == [True] * 4


def resumed(world, folder):
    def start(seed):
        options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32), "reshard_after_forward": False}
        model, mesh = fsdp_by_tp(world, Shard(1), divisor=1, seed=seed, options=options, shared=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        return model, mesh, optimizer, {"run": moedist.TrainingState(model, optimizer)}

    def train(model, mesh, optimizer, _):
        loss_of(model, mesh.get_local_rank("dp"), mesh["tp"], Shard(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        moedist.update_balance(model)
        return [whole(tensor).clone() for tensor in model.state_dict().values()]

    first, second = start(0), start(1)
    before = train(*first)
    with torch.no_grad():  # an evaluation leaves the parameters gathered
        loss_of(first[0], 0, first[1]["tp"], Shard(1))
    dcp.save(first[-1], checkpoint_id=folder)
    dcp.load(second[-1], checkpoint_id=folder)
    return before, train(*first), train(*second)


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_and_all_ranks_keep_the_same_weights(tmp_path):
    runs = on_ranks(4, resumed, str(tmp_path))
    for before, *after in runs:
        assert all(all_same(state, runs[0][1]) for state in after) and not all_same(before, after[0])


def misuses(world):
    mesh = meshes()
    tp, advice = mesh["tp"], r"different tokens.* moedist.TokenParallel\(Shard\(1\)\)"
    moedist.shard_experts(model := make_model(), world)
    apply_plan(model, tp, Shard(1), style=False)
    moedist.TrainingState(model, torch.optim.AdamW(model.parameters())).state_dict()  # it steps, with zero gradients
    model[0].moe(torch.zeros_like(batch(0)))
    with pytest.raises(ValueError, match=advice):
        loss_of(model, 0, tp, Shard(1))
    if not GPU:  # where the process would end
        moedist.shard_experts(model := make_model(), world)
        with pytest.raises(ValueError, match="different numbers of tokens"):
            apply_plan(model, tp, Shard(1))[0].moe(batch(0)[:, : 4 - tp.get_local_rank()])
    with pytest.raises(ValueError, match=r"gradient_divisor=2$"):  # each loss is computed twice
        stepped(world, Replicate(), style=False, divisor=1)

    moedist.shard_experts(model := make_model(), mesh["dp"])
    with pytest.raises(ValueError, match="summed over only 1 of them; give shard_experts a mesh that holds them all"):
        loss_of(apply_plan(model, tp, Shard(1)), 0, tp, Shard(1))

    moedist.shard_experts(model := make_model(), world)
    apply_plan(model, tp, Shard(1), shared=True)
    with pytest.raises(ValueError, match="shared_experts is sharded by tensor parallelism"):
        moedist.freeze(model)
    moedist.set_balance_group(model, mesh.get_group("dp"))
    with pytest.raises(ValueError, match="give set_balance_group a group that holds them all"):
        loss_of(model, 0, tp, Shard(1))
    moedist.set_balance_group(model, None)
    moedist.add_adapters(model, rank=4)
    with pytest.raises(ValueError, match="shared_experts is sharded by tensor parallelism"):
        moedist.merge_adapters(model)
    model[0].moe.shared_experts.up_proj = nn.Sequential(model[0].moe.shared_experts.up_proj)
    with pytest.raises(ValueError, match="up_proj has been replaced by a Sequential"):
        loss_of(model, 0, tp, Shard(1))

    with pytest.raises(ValueError, match="must be placements"):
        moedist.TokenParallel(1)
    with pytest.raises(ValueError, match="was given a Block"):
        parallelize_module(make_model()[0], tp, moedist.TokenParallel(Shard(1)))
    with pytest.raises(ValueError, match="one placement for each dimension"):
        parallelize_module(make_model()[0].moe, mesh, moedist.TokenParallel(Shard(1)))
    dist.barrier()


@pytest.mark.slow
def test_what_would_give_other_gradients_is_refused():
    on_ranks(4, misuses)


def plain_shards_in_one_graph(world):
    model = make_model(balance=BalanceConfig(), shared_intermediate_size=0, shared_expert_gate=False)
    moedist.shard_experts(model, world)
    model[0].moe.compile(backend=BACKEND, fullgraph=True)
    loss_of(apply_plan(model, world, Shard(1), style=False), 0, world, Shard(1)).backward()
    with pytest.raises(ValueError, match="different tokens"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.slow
def test_plain_shards_of_a_sequence_in_a_compiled_graph_are_refused_at_the_step():
    on_ranks(2, plain_shards_in_one_graph)
