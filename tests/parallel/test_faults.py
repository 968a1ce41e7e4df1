"""Ranks that disagree, bad tokens, bad calls, and ranks that die."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import moedist
from moedist import BalanceConfig, ExchangeConfig, MoEConfig, Recipe, RouterConfig
from moedist.quant import quantize
from tests.parallel.problems import SIZES, grid, sharded_problem
from tests.ranks import join, on_ranks
from tests.reference import make_layer
from tests.sides import BEST_DEVICE, GPU, needs_gpu, same_bytes

CHANGES = {
    "hidden_size": {"hidden_size": 96},
    "intermediate_size": {"intermediate_size": 64},
    "num_experts": {"num_experts": 7},
    "top_k": {"top_k": 2},
    "activation": {"activation": "geglu"},
    "recipe.gradient_rounding": {"recipe": Recipe(gradient_rounding="nearest")},
    "router.scaling_factor": {"router": RouterConfig(scaling_factor=2.5)},
    "balance.aux_loss": {"balance": BalanceConfig(aux_loss=0.1)},
    "exchange.chunks": {"exchange": ExchangeConfig(chunks=2)},
}


def unlike_layers(world):
    mesh, last, config = grid(), dist.get_rank() == 3, MoEConfig(*SIZES)
    for field, changes in CHANGES.items():
        model = torch.nn.Sequential(moedist.MoE(config), moedist.MoE(replace(config, **changes) if last else config))
        with pytest.raises(ValueError, match=rf"in expert layer 1, {field} is \[(.+), \1, \1, .+\] by rank"):
            moedist.shard_experts(model.to(BEST_DEVICE), mesh)
    for field, odd in (
        (r"number of expert layers is \[1, 1, 1, 0\]", torch.nn.Identity()),
        (r"gate_up_proj\.dtype", moedist.MoE(config).bfloat16()),
        (r"gate_up_proj\.requires_grad", moedist.MoE(config).requires_grad_(False)),
    ):
        with pytest.raises(ValueError, match=field):
            moedist.shard_experts((odd if last else moedist.MoE(config)).to(BEST_DEVICE), mesh)
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def test_ranks_whose_configs_disagree_all_get_an_error_that_names_the_field():
    assert not any(on_ranks(4, unlike_layers))


def unlike_forwards(mesh):
    (layer, x, _), rank = sharded_problem(mesh, "bf16", [4, 4]), dist.get_rank()
    with pytest.raises(ValueError, match=r"dtype is \[torch.float32, torch.bfloat16\] by rank"):
        layer(x if rank else x[:0].float())
    with pytest.raises(ValueError, match=r"k is \[1, 2\] by rank"):
        layer.experts(x, x[:, : rank + 1].long(), x[:, : rank + 1])
    with pytest.raises(ValueError, match=r"is_grad_enabled\(\) is \[False, True\]"), torch.set_grad_enabled(rank == 1):
        layer(x)
    moedist.set_recipe(layer, "mxfp4" if rank else "nvfp4")
    with pytest.raises(ValueError, match=r"recipe.name is \[nvfp4, mxfp4\] by rank"):
        layer(x)
    moedist.set_recipe(layer, "bf16")
    y = layer(x)
    with torch.no_grad():
        layer.experts.down_proj.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()
    if not GPU:
        layer, x, _ = sharded_problem(mesh, "bf16", [4, 4], exchange={"max_rows": 4, "max_pairs": 24})
        with pytest.raises(ValueError, match=r"gradient is needed is \[False, True\]"):
            layer.requires_grad_(False)(x.clone().requires_grad_(rank == 1))
    return y.detach()


def test_ranks_whose_calls_disagree_all_raise_and_can_go_on():
    assert all(y.isfinite().all() and y.any() for y in on_ranks(2, unlike_forwards))


def refusals_and_noise(mesh):
    model = torch.nn.Sequential(make_layer("nvfp4", sizes=SIZES), make_layer("nvfp4")).to(BEST_DEVICE)
    with pytest.raises(ValueError, match=r"num_experts=5 must be a multiple of 2.*4 or 6"):
        moedist.shard_experts(model, mesh)
    assert not any(isinstance(p, DTensor) for p in model.parameters())
    with pytest.raises(ValueError, match="no experts"):
        moedist.shard_experts(torch.nn.Linear(1, 1), mesh)
    with pytest.raises(ValueError, match="no experts"), moedist.no_sync(torch.nn.Linear(1, 1)):
        pass
    with pytest.raises(ValueError, match=r"\(experts,\) or \(replicas, experts\)"):
        moedist.shard_experts(model[0], init_device_mesh(BEST_DEVICE.type, (1, 1, 2)))
    moedist.shard_experts(model[0], mesh)
    with pytest.raises(ValueError, match="already sharded"):
        moedist.shard_experts(model[0], mesh)
    for name, weight in list(model[1].experts.named_parameters()):
        setattr(model[1].experts, name, torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(1)])))
    first = DeviceMesh(BEST_DEVICE.type, [0])
    if dist.get_rank() == 1:  # alone, so a collective before the error would hang
        with pytest.raises(ValueError, match="hidden_size=64"):
            model[0](torch.ones(3, 32, device=BEST_DEVICE))
        with pytest.raises(ValueError, match=r"shard them with moedist\.shard_experts"):
            model[1](torch.ones(3, 64, device=BEST_DEVICE))
        with pytest.raises(ValueError, match="does not hold rank 1"):
            moedist.shard_experts(model[1], first)
    torch.manual_seed(0)
    return quantize(torch.randn(8, 64, device=BEST_DEVICE), "nvfp4", rounding="stochastic").codes


def test_bad_calls_are_refused_and_ranks_round_differently():
    first, second = on_ranks(2, refusals_and_noise)
    assert not torch.equal(first, second)


@torch.no_grad()
def with_a_bad_token(mesh):
    runs = []
    for recipe in ("nvfp4", "nvfp4_fp8grad", "mxfp4", "bf16"):
        for exchange in ({}, {"return_bits": 8, "chunks": 2, "max_rows": 40, "max_pairs": 240}):
            layer, x, _ = sharded_problem(mesh, recipe, [40, 40], exchange=exchange)
            clean = layer(x)
            x[:2, 5] = torch.tensor([torch.nan, torch.inf])
            runs.append((clean, layer(x)))
    return runs


def test_nan_in_a_token_stays_in_that_token_s_output():
    for runs in on_ranks(2, with_a_bad_token):
        for clean, got in runs:
            assert not got[:2].isfinite().any() and same_bytes(got[2:], clean[2:])


def exits(count, function, folder):
    """Each rank's exit code and error output. Unlike torchrun, nothing here ends a rank because another has failed."""
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=logged, args=(function, rank, count, folder)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + 200
    for rank in ranks:
        rank.join(deadline - time.monotonic())
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    return codes, [(folder / f"{rank}.log").read_text() for rank in range(count)]


def logged(function, rank, count, folder):
    with (folder / f"{rank}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    function(rank, count, folder)


def killed_between_forward_and_backward(rank, count, folder):
    layer, x, dy = problem_after_a_step(join(rank, count, folder), {})
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
    for _ in range(3):
        y = layer(x)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        y.backward(dy)


def problem_after_a_step(mesh, exchange):
    layer, x, dy = sharded_problem(mesh, "bf16", [40] * 3, exchange=exchange)
    layer(x).backward(dy)
    dist.barrier()
    print("stepped", file=sys.stderr, flush=True)
    return layer, x, dy


def test_a_killed_rank_makes_the_others_fail(tmp_path):
    (first, killed, last), logs = exits(3, killed_between_forward_and_backward, tmp_path)
    assert all("stepped" in log for log in logs), logs
    assert killed == -signal.SIGKILL and first not in (0, None) and last not in (0, None)


def overflow_in_a_replay(rank, count, folder):
    layer, x, _ = problem_after_a_step(join(rank, count, folder), {"max_rows": 40, "max_pairs": 200})
    torch.set_grad_enabled(False)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer(x)
    graph.replay()
    torch.cuda.synchronize()
    print("replayed", file=sys.stderr, flush=True)
    x[:, 0], layer.gate.weight.data[:3, 0] = 4, 2
    graph.replay()
    torch.cuda.synchronize()


@needs_gpu
def test_an_overflow_inside_a_cuda_graph_ends_every_rank_and_names_the_budget(tmp_path):
    codes, logs = exits(2, overflow_in_a_replay, tmp_path)
    assert all(code not in (0, None) for code in codes), logs
    assert all("replayed" in log and "overflows exchange.max_pairs=200" in log for log in logs), logs
