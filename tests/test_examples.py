"""The docs' examples. A page's blocks run in order, and each sees the names of those before it."""

import contextlib
import os
import re

import pytest
import torch
import torch.distributed as dist

import moedist
from tests.processes import ROOT
from tests.ranks import on_ranks
from tests.sides import GPU


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def run(blocks, **names):
    for block in blocks:
        exec(block, names)
    return names


def test_api():
    pytest.importorskip("transformers")
    names = run(blocks_of("api.md"))
    assert names["y"].any(-1).sum(1).tolist() == [10, 7]
    assert all(parameter.grad.any() for parameter in names["model"].parameters())


def test_accumulation():
    assert all(parameter.grad.any() for parameter in run(blocks_of("accumulation.md"))["model"].parameters())


def test_routing():
    names = run(blocks_of("routing.md"))
    assert all(layer.gate.e_score_correction_bias.any() for layer in names["model"])
    assert {name: bitmap.shape for name, bitmap in names["bitmaps"].items()} == {"0": (2, 10, 1), "1": (2, 10, 1)}
    assert torch.equal(names["routing_map"], names["probs"] > 0) and names["loss"].requires_grad


def _with_a_tiny_model(mesh, folder, dataset):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("LOCAL_RANK", rank)
    converting, loading, training = (
        re.sub(r'"(ibm-granite|Qwen)/.*?"', '"model"', block).replace("bf16=True", f"bf16=True, use_cpu={not GPU}")
        for block in blocks_of("transformers.md")
    )
    with contextlib.chdir(folder):
        names = run([converting])
        dist.barrier()  # only rank 0 has saved
        names = run([loading, training], **names, dataset=dataset)
    return [len(shard.to_local()) for shard in moedist.expert_parameters(names["model"])]


def test_transformers_on_two_ranks(tmp_path):
    pytest.importorskip("accelerate")
    from tests.hf.models import E, tiny, tokens

    tiny("qwen3_moe").save_pretrained(tmp_path / "model")
    dataset = [{"input_ids": row, "labels": row} for row in tokens(rows=4, device="cpu")]
    assert on_ranks(2, _with_a_tiny_model, tmp_path, dataset) == [[E // 2] * 4] * 2
    assert (tmp_path / "run" / "checkpoint-3" / "optimizer").is_dir()
