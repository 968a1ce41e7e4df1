"""The docs' examples. A page's blocks run in order, and each sees the names of those before it."""

import contextlib
import os
import re

import pytest
import torch
import torch.distributed as dist

import moedist
from moedist.experts.state import state_of
from tests.processes import ROOT
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, GPU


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


def test_accumulation():
    names = run(blocks_of("accumulation.md"))
    assert all(parameter.grad.any() for parameter in names["model"].parameters())
    assert names["outputs"][-1].equal(names["model"](names["batches"][-1]))


def test_recipes():
    assert state_of(run(blocks_of("recipes.md"))["layer"].experts).config.recipe.four_over_six


def test_routing():
    names = run(blocks_of("routing.md"))
    assert all(layer.gate.e_score_correction_bias.any() for layer in names["model"])
    assert names["y"].shape == (20, 64) and names["y"].any(-1).all()


def test_routing_replay():
    names = run(blocks_of("routing-replay.md"))
    assert all(layer.gate.weight.grad.any() for layer in names["model"])
    assert {name: bitmap.shape for name, bitmap in names["bitmaps"].items()} == {"0": (2, 10, 1), "1": (2, 10, 1)}


def test_router_functions():
    routing, engine = blocks_of("router-functions.md")
    names = run([routing])
    torch.testing.assert_close(names["weights"], names["logits"].gather(1, names["indices"].long()).softmax(1))
    names = run([engine], **names)
    assert torch.equal(names["routing_map"], names["probs"] > 0) and names["loss"].requires_grad


def test_dispatcher():
    names = run(blocks_of("dispatcher.md"))
    torch.testing.assert_close(names["y"], names["x"].relu())


def test_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(blocks_of("checkpoints.md"))
    model = moedist.MoE(names["model"].config)
    optimizer = torch.optim.AdamW(model.parameters())
    names["dcp"].load({"run": moedist.TrainingState(model, optimizer)}, checkpoint_id="checkpoint")
    torch.testing.assert_close(model.state_dict(), names["model"].state_dict(), rtol=0, atol=0)
    assert [state["step"] for state in optimizer.state.values()] == [1] * 3


def test_selective_checkpointing():
    layer, x = moedist.MoE(moedist.MoEConfig(64, 32, 4, 2)), torch.randn(10, 64)
    y = run(blocks_of("distributed.md")[-1:], torch=torch, layer=layer, x=x)["y"]
    y.sum().backward()
    assert y.equal(layer(x)) and layer.experts.down_proj.grad.any()


def test_the_readme_s_transformers_models(tmp_path, monkeypatch):
    """Each example stands alone. A step takes the place of its comment on training."""
    from tests.hf.models import tiny, tokens

    def train(model):
        model(tokens(device=model.device), labels=tokens(device=model.device)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()

    monkeypatch.chdir(tmp_path)
    tiny("qwen3_moe").save_pretrained("model")
    converting, tuning = (
        re.sub(r'"(ibm-granite|Qwen)/.*?"', '"model"', block)
        .replace('"cuda"', repr(BEST_DEVICE.type))
        .replace("# Train here", "train(model)  #")
        for block in blocks_of("../README.md")
        if "moedist.hf" in block
    )
    run([converting], train=train)
    assert "nvfp4-pack-quantized" in (tmp_path / "tuned" / "config.json").read_text()

    tuned = run([tuning], train=train)["model"]
    loaded = moedist.hf.from_pretrained("model", "nvfp4_w4a8", frozen=True, device=BEST_DEVICE)
    before = loaded(tokens()).logits
    moedist.hf.load_adapters(loaded, "adapters")
    assert loaded(tokens()).logits.equal(tuned(tokens()).logits) and not before.equal(tuned(tokens()).logits)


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
