"""Several ranks against one process on the same global batch."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import moedist
from moedist import Recipe
from moedist.quant import quantize
from tests.ranks import on_ranks
from tests.reference import make_layer, results
from tests.sides import BEST_DEVICE, all_same, error, same_bytes

SIZES = (64, 32, 12, 3)
# Tokens on each of up to four ranks, and whether all choose experts of the first rank.
BATCHES = [([150, 33, 70, 1], False), ([0, 40, 9, 0], False), ([20, 30, 5, 8], True), ([0, 0, 0, 0], False)]


def problem(recipe, counts, collapsed):
    torch.manual_seed(0)
    layer = make_layer(recipe, BEST_DEVICE, torch.bfloat16, SIZES)
    x, dy = (torch.randn(sum(counts), 64).to(BEST_DEVICE, torch.bfloat16) for _ in range(2))
    if collapsed:
        x[:, 0] = 4
        layer.gate.weight.data[:3, 0] = 2
    return layer, x, dy


def sharded_results(mesh, recipe):
    out = []
    for counts, collapsed in BATCHES:
        layer, x, dy = problem(recipe, counts[: mesh.size()], collapsed)
        moedist.shard_experts(layer, mesh)
        got = results(layer, *(part.split(counts[: mesh.size()])[dist.get_rank()] for part in (x, dy)))
        assert all(grad.placements == (Shard(0),) for grad in got[3:])
        out.append([part.detach() for part in got[:3]] + [grad.to_local() for grad in got[3:]])
    return out


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("recipe", [Recipe(name="bf16"), Recipe(matmul="fp8", gradient_rounding="nearest")], ids=str)
def test_outputs_and_gradients_agree_with_one_process(recipe, ranks):
    by_rank = on_ranks(ranks, sharded_results, recipe)
    for (counts, collapsed), *parts in zip(BATCHES, *by_rank, strict=True):
        y, dx, gate, gate_up, down = zip(*parts, strict=True)
        got = (
            torch.cat(y),
            torch.cat(dx),
            sum(g.float() for g in gate),
            torch.cat(gate_up) * ranks,
            torch.cat(down) * ranks,
        )
        for part, want in zip(got, results(*problem(recipe, counts[:ranks], collapsed)), strict=True):
            assert error(part, want) < 2**-8


def watched_step(mesh):
    layer, x, dy = problem(Recipe(gradient_rounding="nearest"), [40] * mesh.size(), False)
    moedist.shard_experts(layer, mesh)
    mine = [part.chunk(mesh.size())[dist.get_rank()] for part in (x, dy)]
    before = moedist.comm.bytes_sent()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        results(layer, *mine)
    return [(call.args[1], call.args[3]) for call in spy.call_args_list], moedist.comm.bytes_sent() - before


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_four_bit_row_per_token_and_rank_with_the_codes_of_one_process(ranks):
    layer, x, dy = problem("nvfp4", [40] * ranks, False)
    destinations = (x.float() @ layer.gate.weight.float().T).topk(3).indices.cpu() // (12 // ranks)
    for rank, (calls, counted) in enumerate(on_ranks(ranks, watched_step)):
        tokens = [[t for t in range(40 * rank, 40 * rank + 40) if peer in destinations[t]] for peer in range(ranks)]
        _, forward, returned, backward, returned_gradients = calls
        # 32 bytes of codes, 4 of scales, 4 of outer scale; forward also 2 of bitmap and 12 of weights. Padded to 16.
        for (rows, splits), values, width in ((forward, x, 64), (backward, dy, 48)):
            want = quantize(values.cpu()[[t for peer in tokens for t in peer]], "nvfp4", outer="row")
            assert (splits, rows.shape[1]) == ([len(peer) for peer in tokens], width)
            assert same_bytes(
                rows[:, :40], torch.cat([want.codes, want.scales, want.outer_scale[:, None].view(torch.uint8)], 1)
            )
        assert (returned[0].shape[1], returned_gradients[0].shape[1]) == (128, 144)
        assert counted == sum((sum(splits) - splits[rank]) * rows[0].nbytes for rows, splits in calls)


def ddp_step(mesh):
    torch.manual_seed(dist.get_rank())  # the first rank's weights must win
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), make_layer("bf16", sizes=SIZES)).to(BEST_DEVICE)
    x = torch.randn(2, 30, 64, generator=torch.Generator().manual_seed(9))[dist.get_rank()].to(BEST_DEVICE)
    moedist.shard_experts(model, mesh)
    model = copy.deepcopy(model)
    assert all(isinstance(p, DTensor) and p.shape[0] == 12 for p in moedist.expert_parameters(model))
    wrapped = torch.nn.parallel.DistributedDataParallel(torch.compile(model, backend="eager"))
    wrapped(x).square().mean().backward()
    norm = moedist.clip_grad_norm_(model.parameters(), 1e-4)
    return [norm, *(p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in model.parameters())]


def test_ddp_and_clipping_give_the_gradients_of_one_process():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), make_layer("bf16", sizes=SIZES))
    model(torch.randn(2, 30, 64, generator=torch.Generator().manual_seed(9))).square().mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
    assert norm > 1e-4
    for got in on_ranks(2, ddp_step):
        for part, want in zip(got, [norm, *(p.grad for p in model.parameters())], strict=True):
            assert error(part, want) < 1e-5


def reused_and_compiled(mesh):
    layer, x, dy = problem(Recipe(gradient_rounding="nearest"), [30], False)
    moedist.shard_experts(layer, mesh)

    def run(module):
        return [part.to_local() if isinstance(part, DTensor) else part.detach() for part in results(module, x, dy)]

    with moedist.reuse_weights(layer):
        run(layer)
        with torch.no_grad():
            layer.experts.down_proj.mul_(3)
        run(layer)
        with torch.no_grad():
            layer.experts.down_proj.to_local()[:, 1, 1] = 5
        reused = [run(layer), run(layer)]
    return run(layer), *reused, run(torch.compile(layer, backend="eager"))


def test_sharded_experts_can_be_reused_and_compiled():
    for want, *others in on_ranks(2, reused_and_compiled):
        assert all(all_same(got, want) for got in others)


def frozen_with_an_idle_rank(mesh):
    layer, x, dy = problem("bf16", [20], False)
    moedist.shard_experts(layer.requires_grad_(False), mesh)
    x, dy = (x.requires_grad_(), dy) if dist.get_rank() else (x[:0], dy[:0])
    layer(x).backward(torch.cat([dy.new_zeros(1), dy.flatten()])[1:].view_as(dy))  # at an odd address
    return x.grad


def test_a_rank_that_needs_no_gradient_still_serves_its_peer_s_backward():
    idle, busy = on_ranks(2, frozen_with_an_idle_rank)
    assert idle is None
    assert error(busy, results(*problem("bf16", [20], False))[1]) < 2**-8


def disagreements_and_meta(mesh):
    layer, rank = moedist.MoE(moedist.MoEConfig(*SIZES, recipe="bf16"), device="meta"), dist.get_rank()
    moedist.shard_experts(layer, mesh)
    torch.manual_seed(0)
    for part in layer.to_empty(device=BEST_DEVICE).children():
        part.reset_parameters()
    x = torch.ones(4, 64, device=BEST_DEVICE)
    with pytest.raises(ValueError, match=r"dtype is \[torch.float32, torch.bfloat16\] by rank"):
        layer(x.bfloat16() if rank else x[:0])
    with pytest.raises(ValueError, match=r"k is \[1, 2\] by rank"):
        layer.experts(x, x[:, : rank + 1].long(), x[:, : rank + 1])
    moedist.set_recipe(layer, "mxfp4" if rank else "nvfp4")
    with pytest.raises(ValueError, match=r"recipe is \['nvfp4', 'mxfp4'\] by rank"):
        layer(x)
    moedist.set_recipe(layer, "bf16")
    y = layer(x)
    with torch.no_grad():
        layer.experts.down_proj.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()
    return layer.experts.down_proj.detach().to_local()


def test_ranks_that_disagree_all_raise_and_one_seed_gives_them_unlike_experts():
    assert error(*on_ranks(2, disagreements_and_meta)) > 1


def refusals_and_noise(mesh):
    model = torch.nn.Sequential(make_layer("nvfp4", sizes=SIZES), make_layer("nvfp4")).to(BEST_DEVICE)
    if dist.get_rank() == 0:  # alone, so a collective before the error would hang
        with pytest.raises(ValueError, match=r"num_experts=5 must be a multiple of 2.*4 or 6"):
            moedist.shard_experts(model, mesh)
        with pytest.raises(ValueError, match="no experts"):
            moedist.shard_experts(torch.nn.Linear(1, 1), mesh)
    assert not any(isinstance(p, DTensor) for p in model.parameters())
    with pytest.raises(ValueError, match="1-D DeviceMesh"):
        moedist.shard_experts(model[0], init_device_mesh(BEST_DEVICE.type, (1, 2)))
    moedist.shard_experts(model[0], mesh)
    with pytest.raises(ValueError, match="already sharded"):
        moedist.shard_experts(model[0], mesh)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="hidden_size=64"):
            model[0](torch.ones(3, 32, device=BEST_DEVICE))
    torch.manual_seed(0)
    return quantize(torch.randn(8, 64, device=BEST_DEVICE), "nvfp4", rounding="stochastic").codes


def test_errors_come_before_any_collective_and_ranks_round_differently():
    first, second = on_ranks(2, refusals_and_noise)
    assert not torch.equal(first, second)
