"""Sharded experts in one compiled graph, and under selective checkpointing."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import lookup_backend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moedist
from tests.parallel.problems import NEAREST, gradients, grid, local_results, loss_of, make_model, sharded_problem, worst
from tests.parallel.test_wrappers import accumulating, ddp, fsdp_with_experts
from tests.ranks import on_ranks
from tests.sides import GPU, all_same, within

BACKEND = "inductor" if GPU else "aot_eager"
BUDGETS = {"max_rows": 30, "max_pairs": 180}


class Checkpointed(nn.Module):
    def __init__(self, layer, selective, op=torch.ops._c10d_functional.all_to_all_single.default):
        super().__init__()
        self.layer = layer
        self.options = {"context_fn": partial(create_selective_checkpoint_contexts, [op])} if selective else {}

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False, **self.options)


def wrapped(layer, kind):
    return layer if kind == "plain" else Checkpointed(layer, kind == "selective")


def with_transfers(*step):
    """A step's results, and the number of its all-to-alls that reached the process group."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        got = local_results(*step)
    return got, sum(event.name == "c10d::alltoall_base_" for event in profiler.events())


def selectively(mesh):
    for exchange, forward, backward in (({}, 3, 3), (BUDGETS | {"chunks": 2}, 6, 5)):
        layer, x, dy = sharded_problem(mesh, NEAREST, [30, 7], exchange=exchange)
        runs = {}
        for kind in ("plain", "selective", "whole"):
            before = moedist.comm.bytes_sent()
            runs[kind] = *with_transfers(wrapped(layer, kind), x, dy), moedist.comm.bytes_sent() - before
        assert all(all_same(got, runs["plain"][0]) for got, _, _ in runs.values())
        assert [count for _, count, _ in runs.values()] == [forward + backward] * 2 + [2 * forward + backward]
        assert runs["plain"][2] == runs["selective"][2] < runs["whole"][2]
        # This op writes into a buffer, so a policy that saved it would leave the recomputation's unfilled.
        in_place = Checkpointed(layer, True, torch.ops.c10d.alltoall_base_.default)
        assert all_same(local_results(in_place, x, dy), runs["plain"][0])


def test_selective_checkpointing_can_save_the_exchange_and_then_sends_nothing_twice():
    on_ranks(2, selectively)


def compiled_steps(mesh, cases):
    for backend, recipe, exchange, kind, counts in cases:
        torch.compiler.reset()
        layer, x, dy = sharded_problem(mesh, recipe, counts, exchange=exchange)
        compiled = torch.compile(wrapped(layer, kind), fullgraph=True, dynamic=True, backend=backend)
        local_results(compiled, x.clone(), dy.clone())
        step = x[3:].clone(), dy[3:].clone()
        with torch.compiler.set_stance("fail_on_recompile"):
            (y, *others), transfers = with_transfers(compiled, *step)
        (want, *wanted), least = with_transfers(layer, *step)
        assert all_same([y, *others[2:]], [want, *wanted[2:]])
        assert within(2**-8, others[:2], wanted[:2])  # Inductor rounds the gate's part of these less often
        assert transfers > least if kind == "whole" else transfers == least


@pytest.mark.slow
def test_one_graph_serves_any_counts_and_gives_the_eager_results():
    everything = BUDGETS | {"chunks": 2, "return_bits": 8}
    cases = [
        ("inductor", NEAREST, {}, "selective", [30, 9]),
        (BACKEND, "bf16", everything, "whole", [30, 0]),
        ("eager", "bf16", {}, "plain", [30, 9]),
    ]
    if GPU:  # compiling takes long
        cases += [(BACKEND, "bf16", {"chunks": 2}, "whole", [0, 30]), (BACKEND, NEAREST, BUDGETS, "selective", [30, 9])]
    on_ranks(2, compiled_steps, cases)


def read_after_a_checkpoint(mesh):
    layer, x, dy = sharded_problem(mesh, "bf16", [9, 0])
    model = nn.Sequential(wrapped(layer, "whole"), nn.SiLU())
    got, transfers = with_transfers(torch.compile(model, fullgraph=True, backend=BACKEND), x, dy)
    assert transfers == 8 and within(2**-6, got[2:], local_results(model, x, dy)[2:])


@pytest.mark.slow
def test_a_rank_without_tokens_repeats_the_same_transfers_as_its_peer():
    """To that rank's compiler, saving the activation's input is free."""
    on_ranks(2, read_after_a_checkpoint)


def checkpointed_without_fullgraph(mesh):
    graphs = []

    def compiled(module, backend="eager"):
        torch.compiler.reset()
        graphs.clear()
        return torch.compile(module, backend=lambda *graph: graphs.append(graph) or lookup_backend(backend)(*graph))

    layer, x, dy = sharded_problem(mesh, "bf16", [9, 5])
    block = nn.Sequential(nn.SiLU(), layer)
    want = local_results(block, x, dy)
    assert all_same(local_results(compiled(checkpoint_wrapper(block)), x, dy), want) and len(graphs) == 1
    got = local_results(compiled(checkpoint_wrapper(block), "inductor"), x, dy)
    assert within(2**-6, got, want) and len(graphs) == 1

    layer, x, dy = sharded_problem(mesh, "bf16", [9, 5], exchange=BUDGETS)
    want = local_results(layer, x, dy)
    with pytest.warns(UserWarning, match="runs all of that checkpoint eagerly; pass fullgraph=True, or compile inside"):
        assert all_same(local_results(compiled(wrapped(layer, "whole")), x, dy), want)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert all_same(local_results(compiled(wrapped(layer, "whole")), x, dy), want) and len(graphs) == 1
    block = nn.Sequential(nn.SiLU(), layer)
    inside = wrapped(compiled(lambda x: layer(torch.nn.functional.silu(x))), "whole")
    inside.block = block  # for its parameters
    assert all_same(local_results(inside, x, dy), local_results(block, x, dy)) and len(graphs) == 1


@pytest.mark.slow
def test_a_checkpointed_block_is_one_graph_with_default_settings():
    on_ranks(2, checkpointed_without_fullgraph)


def branching_after_a_checkpoint(mesh):
    class Branching(Checkpointed):
        def forward(self, x):
            y = super().forward(x)
            return y * 2 if (x[0] > 0).long().tolist()[0] else y

    layer, x, dy = sharded_problem(mesh, "bf16", [9, 5])
    model = Branching(layer, False)
    got, transfers = with_transfers(torch.compile(model, backend=BACKEND), x, dy)
    assert transfers == 8 and within(2**-6, got, local_results(model, x, dy))


@pytest.mark.slow
def test_the_user_s_own_scalars_still_break_a_graph_that_holds_a_checkpointed_exchange():
    on_ranks(2, branching_after_a_checkpoint)


def beyond_following(mesh):
    def step(model, under_ddp):
        model.zero_grad()
        wrapper = DistributedDataParallel(model) if under_ddp else model
        wrapper(x.detach().requires_grad_()).backward(dy)
        return gradients(model)

    layer, x, dy = sharded_problem(mesh, "bf16", [9, 5])
    balanced, _, _ = sharded_problem(mesh, "bf16", [9, 5], balance=moedist.BalanceConfig(global_aux_loss=0.5))
    moedist.set_balance_group(balanced, mesh.get_group())
    cases = {
        "that holds a global_aux_loss": checkpoint_wrapper(balanced),
        "that is reentrant": checkpoint_wrapper(layer, CheckpointImpl.REENTRANT),
        "that is inside another": checkpoint_wrapper(checkpoint_wrapper(layer)),
        "that holds another MoE layer": checkpoint_wrapper(nn.Sequential(layer, layer)),
        "under DDP": checkpoint_wrapper(layer),
    }
    for obstacle, model in cases.items():
        torch.compiler.reset()
        want = step(model, obstacle == "under DDP")
        mixed = model if dist.get_rank() else torch.compile(model, backend=BACKEND)
        with nullcontext() if dist.get_rank() else pytest.warns(UserWarning, match=obstacle):
            assert all_same(step(mixed, obstacle == "under DDP"), want)


@pytest.mark.slow
def test_a_checkpoint_that_an_eager_rank_could_not_follow_is_not_compiled_unasked():
    on_ranks(2, beyond_following)


def with_an_eager_peer(mesh):
    def mixed(model, **options):
        torch.compiler.reset()
        return model if dist.get_rank() else torch.compile(model, backend=BACKEND, **options)

    layer, x, dy = sharded_problem(mesh, "bf16", [9, 5], exchange={"chunks": 2})
    block = nn.Sequential(layer, nn.SiLU())  # whose backward reads the experts' result
    want = local_results(block, x, dy)
    other_policy = Checkpointed(block, True, torch.ops.aten.mm.default)
    for model, transfers in ((wrapped(block, "whole"), 13), (other_policy, 13), (wrapped(block, "selective"), 10)):
        got, count = with_transfers(mixed(model), x, dy)
        assert count == transfers and all_same([got[0], *got[3:]], [want[0], *want[3:]]) and within(2**-8, got, want)

    with pytest.raises(ValueError, match="eagerly in nested activation") if dist.get_rank() else nullcontext():
        wrapped(mixed(wrapped(block, "whole")), "whole")(x)
    if not GPU:  # there these checks are assertions on the device, which end the process
        with pytest.raises(ValueError, match="ranks are in different places"):  # a graph repeats the second call first
            local_results(mixed(wrapped(nn.Sequential(layer, layer), "whole"), fullgraph=True), x, dy)
        layer, x, dy = sharded_problem(mesh, "bf16", [9, 5], exchange=BUDGETS)
        with pytest.raises(ValueError, match=r"checkpoint is compiled is \[True, False\] by rank"):
            local_results(mixed(wrapped(layer, "whole"), fullgraph=True), x, dy)


@pytest.mark.slow
def test_a_rank_that_runs_a_checkpoint_eagerly_makes_the_transfers_of_its_compiled_peer():
    on_ranks(2, with_an_eager_peer)


def compiled_faults(mesh):
    layer, x, dy = sharded_problem(mesh, "bf16", [9, 9])
    compiled, rank = torch.compile(layer, fullgraph=True, backend=BACKEND), dist.get_rank()
    y = checkpoint(compiled, x, use_reentrant=False)
    with torch.no_grad():
        layer.experts.down_proj.to_local().mul_(2)
    with pytest.raises(RuntimeError, match="its parameter has changed"):
        y.backward(dy)

    layer.gate.requires_grad_(False)  # so nothing reads the rows that return to the first rank, which is compiled
    (layer if rank else compiled)(x.clone().requires_grad_(rank == 1)).backward(dy)
    layer.requires_grad_(False)
    with pytest.raises(ValueError, match=r"gradient is needed is \[False, True\] by rank; under torch.compile"):
        (layer if rank else compiled)(x.clone().requires_grad_(rank == 1))
    with pytest.raises(ValueError, match=r"dtype is \[torch.bfloat16, torch.float32\] by rank"):
        layer(x.float()) if rank else compiled(x)

    if not GPU:  # there it ends the process
        layer, x, _ = sharded_problem(mesh, "bf16", [9, 0], True, exchange={"max_rows": 8, "max_pairs": 99})
        with torch.no_grad(), pytest.raises(ValueError, match=r"overflows exchange\.max_rows=8; 9 would hold it"):
            torch.compile(layer, fullgraph=True, backend=BACKEND)(x)


@pytest.mark.slow
def test_compiled_code_keeps_the_checks_and_works_with_an_eager_peer():
    on_ranks(2, compiled_faults)


def accumulated(model):
    with accumulating(model) if dist.is_initialized() else nullcontext():
        loss_of(model, 0).backward()
    loss_of(model, 1).backward()
    return gradients(model)


def under_wrappers(world):
    runs = []
    for wrap in (ddp, fsdp_with_experts):
        model = make_model()[:1]
        part = model[0] if wrap is ddp else model[0].moe.experts  # no graph can hold FSDP's hooks
        part.forward = torch.compile(part.forward, fullgraph=True, backend=BACKEND)
        runs.append(accumulated(wrap(model, world, grid())))
    return runs


@pytest.mark.slow
def test_full_graphs_with_replicas_give_the_gradients_of_one_process():
    want = accumulated(make_model()[:1])
    assert all(worst(got, want) < 1e-4 for runs in on_ranks(4, under_wrappers) for got in runs)
