"""Several ranks against one process on the same global batch."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import moedist
from tests.parallel.problems import NEAREST, grid, local, local_results, problem, sharded_problem, whole, worst
from tests.ranks import on_ranks
from tests.reference import results
from tests.sides import all_same, error

# Tokens on each of up to eight ranks, and whether all choose experts of the first rank.
BATCHES = [
    ([150, 33, 70, 1, 16, 5, 0, 21], False),
    ([0, 40, 9, 0, 0, 3, 0, 0], False),
    ([20, 30, 5, 8, 1, 0, 2, 7], True),
    ([0] * 8, False),
]
OTHERS = {name: replace(NEAREST, name=name) for name in ("nvfp4_fp8grad", "mxfp4")}
OTHERS["nvfp4_nvidia"] = replace(NEAREST, name="nvfp4_nvidia", matmul="auto")


def sharded_results(world, shape, cases):
    mesh, out = world if len(shape) == 1 else grid(shape[0]), []
    for case in cases:
        y, dx, gate, *experts = results(*sharded_problem(mesh, *case))
        assert all(grad.placements == (Replicate(), Shard(0))[-len(shape) :] for grad in experts)
        out.append([y.detach(), dx, gate, *(whole(grad) for grad in experts)])
    return out


def check(shape, recipes, experts_per_rank):
    ranks, sizes = torch.Size(shape).numel(), [(64, 32, held * shape[-1], 3) for held in experts_per_rank]
    cases = [(recipe, counts[:ranks], same, each) for recipe in recipes for each in sizes for counts, same in BATCHES]
    wanted = [results(*problem(*case)) for case in cases]
    for case, want, *parts in zip(cases, wanted, *on_ranks(ranks, sharded_results, shape, cases), strict=True):
        assert worst(joined(parts), want) < 2**-8, case


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1,), (2,), (4,), (8,), (2, 2)], ids=["1", "2", "4", "8", "2x2"])
def test_outputs_and_raw_gradients_agree(shape):
    check(shape, ["bf16", NEAREST], [3, 5, 12])


@pytest.mark.parametrize("name", OTHERS)
def test_so_do_the_other_recipes(name):
    """NVIDIA's has other scales in each replica."""
    for shape in [(2,)] if name == "nvfp4_nvidia" else [(2,), (2, 2)]:
        check(shape, [OTHERS[name]], [3, 6])


def joined(parts):
    y, dx, gate, *experts = zip(*parts, strict=True)
    assert all(all_same([grad], grads[:1]) for grads in experts for grad in grads)
    return torch.cat(y), torch.cat(dx), sum(g.float() for g in gate), *(grads[0] * len(parts) for grads in experts)


def stochastic_steps(mesh):
    layer, x, dy = sharded_problem(mesh, "nvfp4", [90, 30, 0, 41], exchange={"chunks": 2})
    return local_results(layer, x, dy) + local_results(layer, x, dy)


def test_two_runs_with_one_seed_match_bit_for_bit():
    first, second = on_ranks(4, stochastic_steps), on_ranks(4, stochastic_steps)
    assert all(all_same(*runs) for runs in zip(first, second, strict=True))
    assert not all_same(first[0][:5], first[0][5:])  # the rounding does draw


def reused_and_compiled(mesh):
    layer, x, dy = sharded_problem(mesh, NEAREST, [30, 30], shared_intermediate_size=32)
    with moedist.reuse_weights(layer):
        local_results(layer, x, dy)
        with torch.no_grad():
            layer.experts.down_proj.mul_(3)
        local_results(layer, x, dy)
        with torch.no_grad():
            layer.experts.down_proj.to_local()[:, 1, 1] = 5
        reused = [local_results(layer, x, dy) for _ in range(2)]
    y, inputs = layer(x.requires_grad_()), [x, *layer.parameters()]
    reused += [[local(each) for each in (y, *torch.autograd.grad(y, inputs, dy, retain_graph=True))] for _ in range(2)]
    return local_results(layer, x, dy), *reused, local_results(torch.compile(layer, backend="eager"), x, dy)


@pytest.mark.slow
def test_sharded_experts_can_be_reused_retained_and_compiled():
    for want, *others in on_ranks(2, reused_and_compiled):
        assert all(all_same(got, want) for got in others)


def frozen_with_an_idle_rank(mesh):
    layer, x, dy = sharded_problem(mesh, "bf16", [0, 20])
    x = x.clone().requires_grad_(dist.get_rank() == 1)
    layer.requires_grad_(False)(x).backward(torch.cat([dy.new_zeros(1), dy.flatten()])[1:].view_as(dy))  # misaligned
    return x.grad


def test_a_rank_that_needs_no_gradient_still_serves_its_peer_s_backward():
    idle, busy = on_ranks(2, frozen_with_an_idle_rank)
    assert idle is None
    assert error(busy, results(*problem("bf16", [20]))[1]) < 2**-8
