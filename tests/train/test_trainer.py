import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from moedist.experts.flows.decoded import Decoded
from moedist.recipe import NAMES, Recipe
from moedist.train.data import batches, load_corpus, stdlib_files
from moedist.train.loop import accumulate
from moedist.train.model import LanguageModel
from moedist.train.ranks import Ranks
from moedist.train.settings import Settings
from tests.processes import ROOT, output_of, python, start, torchrun
from tests.sides import error

QUICK = ["steps=40", "data.batch_size=8", "data.sequence_length=64", "data.validation_batches=8"]


def settings(*overrides):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        return Settings.from_dict(OmegaConf.to_container(compose("train", list(overrides))))


def run(ranks, *overrides):
    command = [sys.executable, *(torchrun(ranks) if ranks else []), "-m", "moedist.train", *overrides]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def figures(done, label):
    assert done.returncode == 0, done.stderr
    return [float(value.replace(",", "")) for value in re.findall(rf"{label} +([\d.,]*\d)", done.stdout)]


def test_two_ranks_learn_as_one_does_and_nvfp4_follows_bf16(tmp_path):
    two, one = (
        run(2, "--multirun", "recipe=bf16,nvfp4", "accumulation_steps=2", f"hydra.sweep.dir={tmp_path}", *QUICK),
        run(0, "recipe=bf16", *QUICK),
    )
    (bf16, nvfp4), (alone,) = figures(two, "validation loss"), figures(one, "validation loss")
    assert bf16 < 0.6 * figures(one, "loss")[0]
    assert bf16 == pytest.approx(alone, rel=0.02)
    assert nvfp4 == pytest.approx(bf16, rel=0.02)
    wide, narrow = figures(two, "bytes on the wire")
    assert 0 < narrow < 0.8 * wide
    assert figures(one, "bytes on the wire") == [0]
    assert figures(one, "tokens per second")[0] > 0
    assert figures(one, "by layer:")[0] >= 1


def test_two_agents_on_loopback_train_as_two_nodes_and_as_one_node_would():
    job = "-m", "moedist.train", *QUICK, "steps=12", "log_every=4", "model.exchange.chunks=2"
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launch = "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", *master
    agents = [start(*launch, f"--node-rank={n}", *job, NCCL_HOSTID=f"node-{n}", **loopback) for n in range(2)]
    first, second = map(output_of, agents)
    two_nodes, one_node = (re.findall(r"loss +(\d\.\d+)", text) for text in (first, python(*torchrun(2), *job)))
    assert two_nodes == one_node and len(two_nodes) == 5 and float(two_nodes[-1]) < float(two_nodes[0])
    assert "2 × " in first and "loss" not in second


def test_the_auxiliary_loss_and_the_bias_each_even_out_a_load_that_is_uneven_without_them(tmp_path):
    small = "recipe=bf16", "steps=120", "log_every=40", "model.num_layers=1", "model.num_experts=8"
    done = run(0, "--multirun", "balance=none,aux_loss,bias", f"hydra.sweep.dir={tmp_path}", *QUICK, *small)
    neither, auxiliary, bias = figures(done, "expert load +busiest over mean, by layer:")
    assert max(auxiliary, bias) < 1.5 < 2 < neither
    assert len(figures(done, "aux_loss(?= +0)")) == 4


def test_the_balancing_gradient_does_not_grow_with_the_micro_batches():
    model = LanguageModel(settings("recipe=bf16", "balance.sequence_aux_loss=10", "balance.z_loss=1").model)
    batch, gradients = torch.randint(256, (4, 17)), []
    for count in (1, 4):
        model.zero_grad()
        accumulate(model, batch.chunk(count))
        gradients.append(model.blocks[0].moe.gate.weight.grad)
    assert error(*gradients) < 1e-5


def test_accumulation_gives_the_whole_batch_s_gradients_and_quantizes_the_weights_once():
    model = LanguageModel(settings("recipe.gradient_rounding=nearest", "model.num_layers=1").model)
    batch, runs = torch.randint(256, (4, 17)), []
    for count in (1, 4):
        with mock.patch.object(Decoded, "encode_weight", autospec=True, side_effect=Decoded.encode_weight) as spy:
            runs.append([accumulate(model, batch.chunk(count)), model.head.weight.grad, model.embedding.weight.grad])
        assert spy.call_count == 2
        model.zero_grad()
    assert all(error(*pair) < 2**-8 for pair in zip(*runs, strict=True))


def test_a_bad_setting_is_reported_once():
    done = run(2, "model.num_experts=5")
    assert done.returncode != 0
    assert done.stderr.count("model.num_experts=5 must be a multiple of 2") == 1


def test_a_loss_that_is_not_finite_fails_the_run():
    done = run(0, *QUICK, "steps=4", "recipe=bf16", "optimizer.lr=1e30")
    assert done.returncode != 0
    assert "the loss is nan" in done.stderr


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_is_a_choice_and_chosen_layers_stay_in_bf16(name):
    model = LanguageModel(settings(f"recipe={name}", "model.bf16_layers=[-1]").model)
    assert [block.moe.experts.config.recipe for block in model.blocks] == [Recipe.named(name), Recipe.named("bf16")]


def test_overrides_reach_the_layer():
    got = settings("model=small", "recipe.matmul=bf16", "model.router.scaling_factor=2.5", "parallel=replicated")
    assert (got.model.hidden_size, got.model.recipe.matmul, got.model.router.scaling_factor) == (384, "bf16", 2.5)
    assert not got.parallel.shard_experts
    got = settings("balance=bias", "balance.z_loss=1e-3", "model.router.score_function=sqrtsoftplus").model
    assert (got.balance.z_loss, got.router.score_function, got.router.expert_bias) == (1e-3, "sqrtsoftplus", True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.topk=3", "model.topk is not a setting; use model.top_k"),
        ("+model.recipe=bf16", "model.recipe is not a setting"),
        ("+step=3", "use steps"),
        ("~optimizer.lr", "optimizer.lr is missing"),
        ("+balance.zloss=1", "use balance.z_loss"),
        ("balance.bias_update_rate=0.1", "expert_bias=True"),
        ("model.bf16_layers=[2]", "from -2 to 1"),
        ("model.bf16_layers=1", "must be a list"),
        ("steps=0", "steps=0"),
        ("model.top_k=25", "top_k=25"),
        ("model.num_heads=5", "5 rotary heads"),
        ("optimizer.lr=fast", "optimizer.lr='fast'"),
        ("optimizer.betas=0.9", "two numbers"),
        ("optimizer.max_grad_norm=0", "use inf for no clipping"),
        ("parallel.device=tpu", "'cuda'"),
    ],
)
def test_bad_settings(override, message):
    with pytest.raises(ValueError, match=message):
        settings(override)


def test_the_corpus_is_split_by_file_and_batches_do_not_depend_on_the_ranks():
    data = settings().data
    training, validation = load_corpus(data)
    assert len(training) + len(validation) == sum(path.stat().st_size for path in stdlib_files())
    assert 0.01 < len(validation) / len(training) < 0.15

    def first(rank, count):
        return next(batches(training, data, Ranks(rank, count, torch.device("cpu")), seed=1))

    assert torch.equal(torch.cat([first(rank, 3) for rank in range(3)]), first(0, 1))
