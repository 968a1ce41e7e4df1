"""Adapters on sharded experts, frozen or not, give the gradients of float64 in one process."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import moedist
from moedist import ExchangeConfig, Recipe
from moedist.experts.backends import on_tiles
from moedist.runtime.replay import cache
from tests.adapted import batch, exact_results, gradients, plain, results, with_adapters
from tests.parallel.problems import grid, local, whole
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same, error, kernels, needs_triton

OPTIONS = {"activation": "gpt_oss", "mlp_bias": True, "shared_intermediate_size": 32}
COUNTS = [300, 0, 12, 288]


def adapted(frozen, recipe=None, **options):
    layer = plain(recipe or "bf16", BEST_DEVICE, **OPTIONS | options)
    return with_adapters(moedist.freeze(layer, recipe) if frozen else layer)


def own(tensors, counts=COUNTS):
    return [each.split(counts)[dist.get_rank()] for each in tensors]


def ddp(layer, world, mesh):
    moedist.shard_experts(layer, mesh)
    return DistributedDataParallel(layer)


def fsdp(layer, world, mesh):
    moedist.shard_experts(layer, mesh)
    integers = {each for each in layer.parameters() if not each.is_floating_point()}  # torch 2.11 cannot shard them
    return fully_shard(layer, mesh=world, ignored_params=integers | set(moedist.expert_parameters(layer)))


def mean_gradients(model, layer, x, dy, micro_batches=1, recomputed=False):
    """Times the number of ranks, they are the gradients of one process that has all the tokens."""
    with moedist.accumulate(model, micro_batches) if micro_batches > 1 else contextlib.nullcontext():
        for part, d_part in zip(x.tensor_split(micro_batches), dy.tensor_split(micro_batches), strict=True):
            (checkpoint(model, part, use_reentrant=False) if recomputed else model(part)).backward(d_part)
    return {name: whole(grad) * dist.get_world_size() for name, grad in gradients(layer).items()}


def against_float64(world):
    found, inputs, meshes = {}, batch(sum(COUNTS), BEST_DEVICE), {"flat": world, "replicas": grid()}
    for frozen, wrap, mesh in itertools.product((False, True), (ddp, fsdp), meshes):
        want = exact_results(adapted(frozen), *inputs)
        layer = adapted(frozen, exchange=ExchangeConfig(chunks=1 + (wrap is ddp)))
        model, replicated = wrap(layer, world, meshes[mesh]), mesh == "replicas"
        got = mean_gradients(model, layer, *own(inputs), 1 + replicated, recomputed=wrap is fsdp and not replicated)
        assert len(got) == 9
        found[frozen, wrap.__name__, mesh] = max(error(grad, want[name]) for name, grad in got.items())
    return found


def in_a_recipe(world):
    """Tokens are rounded alike on any number of ranks, so only the sums of bf16 results differ."""
    found, inputs = {}, batch(sum(COUNTS), BEST_DEVICE, torch.bfloat16)
    for frozen, recipe in ((True, "nvfp4_w4a8"), (False, Recipe(gradient_rounding="nearest"))):
        want = results(adapted(frozen, recipe, shared_intermediate_size=0), *inputs)
        layer = adapted(frozen, recipe, shared_intermediate_size=0)
        got = mean_gradients(ddp(layer, world, world), layer, *own(inputs))
        found[frozen] = max(error(grad, want[name]) for name, grad in got.items())
    return found


def added_after_sharding(world):
    """Ranks with different seeds get the first one's values."""
    moedist.shard_experts(layer := moedist.freeze(plain(device=BEST_DEVICE)), mesh := grid())
    torch.manual_seed(dist.get_rank())
    moedist.add_adapters(layer, 4)
    a = layer.experts.down_proj_lora_A
    assert a.device_mesh == mesh and local(a).shape[0] == 2
    x = batch(3, BEST_DEVICE, torch.bfloat16)[0]
    with mock.patch.object(on_tiles, "routed_gemm", wraps=on_tiles.routed_gemm) as w4a16, torch.no_grad():
        y = layer(x)
    assert w4a16.call_count == 2 and error(y, moedist.freeze(plain(device=BEST_DEVICE))(x)) < 0.01
    return whole(a).detach()


def resumed(world, folder):
    """The second step of a run, with and without a save and a load onto another mesh before it."""

    def start(mesh):
        model = ddp(adapted(True, "nvfp4_w4a8"), world, mesh)
        return model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)

    def step(model, optimizer, seed):
        x, dy = own(batch(sum(COUNTS), BEST_DEVICE, seed=seed))
        model(x).backward(dy)
        moedist.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [whole(each).detach().clone() for each in model.parameters() if each.requires_grad]

    first, second = start(world), start(grid())
    step(*first, 0)
    dcp.save({"run": moedist.TrainingState(*first)}, checkpoint_id=folder)
    dcp.load({"run": moedist.TrainingState(*second)}, checkpoint_id=folder)
    return max(map(error, step(*second, 1), step(*first, 1)))


def misuses(world):
    model = DistributedDataParallel(plain(device=BEST_DEVICE))
    with pytest.raises(ValueError, match="call add_adapters first"):
        moedist.add_adapters(model, 4)
    with pytest.raises(ValueError, match="before fully_shard"):
        moedist.add_adapters(fully_shard(plain(device=BEST_DEVICE), mesh=world), 4)
    moedist.shard_experts(layer := adapted(True), world)
    x, dy = batch(4, BEST_DEVICE)
    y = layer(x)
    with torch.no_grad():
        layer.experts.down_proj_lora_B.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)
    one_rank = moedist.disable_adapters(layer) if dist.get_rank() == 0 else contextlib.nullcontext()
    with one_rank, pytest.raises(ValueError, match="the use of adapters"):
        layer(x)


def everything(world, folder):
    found = against_float64(world), in_a_recipe(world), added_after_sharding(world), resumed(world, folder)
    misuses(world)
    return found


@pytest.mark.slow
def test_four_ranks_train_adapters_as_one_process_does(tmp_path):
    ranks = on_ranks(4, everything, tmp_path)
    for exact, rounded, a, after_resume in ranks:
        assert max(exact.values()) < 1e-5, exact
        assert max(rounded.values()) < 0.005, rounded
        assert torch.equal(a, ranks[0][2]) and after_resume < 1e-3


def replayed_and_plain(mesh):
    import tests.conftest  # noqa: F401 (it repairs the interpreter)

    runs = []
    for recipe in (None, "nvfp4_w4a8"):
        moedist.shard_experts(layer := adapted(True, recipe, shared_intermediate_size=0), mesh)

        def step(tokens, layer=layer):
            inputs = batch(tokens, BEST_DEVICE, torch.bfloat16, dist.get_rank())
            return [local(each) for each in results(layer, *inputs).values()]

        with kernels(replay=True):
            step(19)
            got = step(22)
            with mock.patch.object(cache, "REPLAY_DEVICES", set()):
                runs.append((got, step(22)))
    return runs


@needs_triton
@pytest.mark.slow
def test_replayed_steps_give_the_bits_of_plain_calls():
    assert all(all_same(*run) for runs in on_ranks(2, replayed_and_plain) for run in runs)
