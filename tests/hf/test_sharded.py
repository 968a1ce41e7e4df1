"""Converted models on several ranks."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moedist
from moedist import Recipe
from moedist.hf.checkpoint.tensor_files import Files
from tests.hf.models import FAMILIES, experts_of, step, tiny, tokens
from tests.hf.stored import EXPERTS, block_fp8, fp8, nvfp4, of_family, quantized
from tests.hf.test_checkpoints import assert_same, contents, gpt_oss_in_mxfp4, in_fp4, stored
from tests.hf.test_convert import NEAREST, assert_close
from tests.parallel.problems import grid, local, whole
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, error


def converted(family, recipe="nvfp4", mesh=None, **settings):
    model = tiny(family, **settings)
    moedist.hf.convert(model, Recipe.named(recipe, **NEAREST))
    if mesh is not None:
        moedist.shard_experts(model, mesh)
    return model


def mean_of_steps(model, count):
    steps = [step(model, tokens(rank)) for rank in range(count)]
    return [
        {name: each[name] if name == "logits" else sum(s[name] for s in steps) / count for name in each}
        for each in steps
    ]


def sizes_for(family, recipe):
    """In FP4, one expert on each rank. A sum of two would travel in bf16, and move some of the next layer's codes."""
    fewer = {"num_local_experts": 2, "num_experts": 2, "n_routed_experts": 2, "n_group": 1}
    return {name: value for name, value in fewer.items() if name in FAMILIES[family] and recipe != "bf16"}


def _every_family(mesh, recipe, folder):
    results = {}
    for family in FAMILIES:
        model = converted(family, recipe, mesh, **sizes_for(family, recipe))
        got = step(DistributedDataParallel(model), tokens(dist.get_rank()))
        results[family] = {name: whole(value) for name, value in got.items()}
        moedist.hf.save_pretrained(model, folder / family)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])
def test_two_ranks_agree_with_one_process_and_save_what_it_would(recipe, tmp_path):
    ranks = on_ranks(2, _every_family, recipe, tmp_path)
    for family in FAMILIES:
        model = converted(family, recipe, **sizes_for(family, recipe))
        for rank, want in zip(ranks, mean_of_steps(model, 2), strict=True):
            assert_close(rank[family], want)
        assert_same(type(model).from_pretrained(tmp_path / family).state_dict(), model.state_dict())


def _one_block(mesh, replicas):
    block = converted("gpt_oss", mesh=grid(replicas) if replicas else mesh).model.layers[0].mlp
    y = block(inputs(dist.get_rank()))[0]
    y.backward(inputs(9))
    assert all(local(parameter.grad).is_contiguous() for parameter in block.parameters())
    return {"y": y.detach()} | {name: whole(value.grad) for name, value in block.experts.named_parameters()}


def inputs(seed):
    return torch.randn(1, 12, 96, generator=torch.Generator().manual_seed(seed)).to(BEST_DEVICE)


@pytest.mark.parametrize(("count", "replicas"), [(2, 0), (4, 2)])
def test_one_fp4_layer_with_transposed_weights_agrees_closely(count, replicas):
    block = converted("gpt_oss").model.layers[0].mlp
    y = block(torch.cat([inputs(rank) for rank in range(count)]))[0]
    y.backward(inputs(9).expand_as(y) / count)
    for rank, got in enumerate(on_ranks(count, _one_block, replicas)):
        assert_close(got, {"y": y[rank][None]} | {n: p.grad for n, p in block.experts.named_parameters()}, 0.01)


def is_routed(name):
    return re.search(r"\.experts\.|\.moe\.\w+_proj", name)


def recorded_reads():
    """A list that from now on gets each name and tensor that this rank's process reads from a checkpoint."""
    reads, read = [], Files.read

    def counted(self, name, rows=None):
        reads.append((name, read(self, name, rows)))
        return reads[-1][1]

    Files.read = counted
    return reads


def _load(mesh, folders):
    reads, results = recorded_reads(), []
    for folder in folders:
        reads.clear()
        model = moedist.hf.from_pretrained(folder, mesh=mesh)
        assert all(value.device.type == BEST_DEVICE.type for value in (*model.parameters(), *model.buffers()))
        state = {name: whole(value) for name, value in model.state_dict().items()}
        results.append((state, sum(value.nbytes for name, value in reads if is_routed(name))))
    return results


def test_each_rank_reads_only_its_own_experts(tmp_path):
    folders = [
        tmp_path / name for name in ("layers", "stacked", "nvfp4", "mxfp4", "fp8", "joined", "shared list", "tied")
    ]
    quantized(tiny("qwen3_moe", "cpu"), folders[4], {EXPERTS: fp8((32, 32))}, block_fp8(32, 32))
    quantized(of_family("step3p7"), folders[5], {r"\.moe\.\w+_proj\.weight$": nvfp4()}, None)
    of_family("ernie4_5_vl_moe").save_pretrained(folders[6])
    of_family("diffusion_gemma").save_pretrained(folders[7])
    tiny("mixtral").save_pretrained(folders[0])
    tiny("gpt_oss").save_pretrained(folders[1])
    moedist.hf.save_pretrained(converted("nemotron_h"), folders[2], "compressed-tensors")
    gpt_oss_in_mxfp4(folders[3])
    for rank in on_ranks(2, _load, folders):
        for folder, (state, count) in zip(folders, rank, strict=True):
            assert_same(state, moedist.hf.from_pretrained(folder).state_dict())
            assert count == sum(value.nbytes for name, value in stored(folder).items() if is_routed(name)) // 2


def _export_under_fsdp(mesh, folder):
    mesh = grid(2)
    model, policy = converted("granitemoe", mesh=mesh["experts"]), MixedPrecisionPolicy(torch.bfloat16)
    for module in experts_of(model).values():
        fully_shard(module, mesh=mesh["replicas"], mp_policy=policy)
    fully_shard(model, mp_policy=policy)
    step(model, tokens(dist.get_rank()))
    moedist.hf.save_pretrained(model, folder / "plain")
    moedist.hf.save_pretrained(model, folder / "fp4", "modelopt")


def test_under_fsdp_the_export_has_the_codes_of_the_bf16_weights_that_trained(tmp_path):
    on_ranks(4, _export_under_fsdp, tmp_path)
    model = tiny("granitemoe")
    model.save_pretrained(tmp_path / "theirs")
    assert_same(stored(tmp_path / "plain"), stored(tmp_path / "theirs"))
    for module in experts_of(model).values():
        module.bfloat16().float()
    assert_same(moedist.hf.from_pretrained(tmp_path / "fp4").state_dict(), in_fp4(model))


def _failures(mesh, folder):
    model = converted("mixtral", mesh=mesh)
    with pytest.raises(ValueError, match="already expert-parallel"):
        moedist.hf.convert(model)
    if dist.get_rank() == 1:
        local(model.model.layers[0].mlp.experts.down_proj)[0, 0, 0] = torch.inf
    with pytest.raises((ValueError, RuntimeError), match=r"experts\.2\.w2 holds NaN") as failure:
        moedist.hf.save_pretrained(model, folder, "modelopt")
    return failure.typename


def test_a_failed_save_raises_on_all_ranks_and_leaves_the_old_one(tmp_path):
    tiny().save_pretrained(tmp_path)
    before = contents(tmp_path)
    assert on_ranks(2, _failures, tmp_path) == ["ValueError", "RuntimeError"] and contents(tmp_path) == before


def _state_and_generation(mesh, folder):
    model, results = converted("qwen3_moe", "bf16", mesh).eval(), {}
    options = {"max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": False, "synced_gpus": True}
    results["generated"] = model.generate(tokens(dist.get_rank()), **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step(DistributedDataParallel(model), tokens(dist.get_rank()))
    optimizer.step()
    dcp.save({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id=folder)
    results["trained"] = {name: whole(value).clone() for name, value in model.state_dict().items()}
    model.load_state_dict(tiny("qwen3_moe").state_dict())
    return results | {"loaded": {name: whole(value) for name, value in model.state_dict().items()}}


def test_generate_whole_state_dicts_and_training_state(tmp_path):
    model, ranks = tiny("qwen3_moe").eval(), on_ranks(2, _state_and_generation, tmp_path)
    for rank, got in enumerate(ranks):
        want = model.generate(tokens(rank), max_new_tokens=2 + 3 * rank, do_sample=False)
        assert torch.equal(got["generated"], want.cpu())
        assert_same(got["loaded"], model.state_dict())
    moedist.hf.convert(model)
    dcp.load({"run": moedist.TrainingState(model, torch.optim.AdamW(model.parameters()))}, checkpoint_id=tmp_path)
    assert_same(model.state_dict(), ranks[0]["trained"])
    assert error(model.lm_head.weight, tiny("qwen3_moe").lm_head.weight) > 1e-3
