"""The manual's scripts and the exchange's benchmark, on several ranks."""

import re

import pytest

from tests.ranks import printed_by
from tests.sides import GPU
from tests.test_examples import blocks_of

ON_ONE_GPU = """
import os
from moedist.train.ranks import share_gpus
share_gpus(int(os.environ["RANK"]))
os.environ["LOCAL_RANK"] = "0"
"""


def script_with(word, page):
    (script,) = (block for block in blocks_of(page) if word in block)
    return script


def losses(script, ranks, folder):
    (folder / "script.py").write_text(ON_ONE_GPU * GPU + script)
    output = printed_by(ranks, folder / "script.py", CHECKPOINT=str(folder / "checkpoint"))
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.slow
def test_the_ddp_script_learns(tmp_path):
    first, *_, last = losses(script_with("DistributedDataParallel", "distributed.md"), 4, tmp_path)
    assert last < 0.7 * first


@pytest.mark.slow
def test_the_fsdp_script_learns_and_resumes_on_fewer_ranks(tmp_path):
    script = script_with("fully_shard", "distributed.md")
    before, after = losses(script, 4, tmp_path), losses(script, 2, tmp_path)
    assert after[-1] < after[0] < 0.7 * before[0]
    assert after[0] == pytest.approx(before[-1], rel=0.1)


@pytest.mark.slow
def test_the_tensor_parallel_script_learns(tmp_path):
    first, *_, last = losses(script_with("parallelize_module", "model-parallelism.md"), 4, tmp_path)
    assert last < 0.7 * first


@pytest.mark.slow
def test_the_pipeline_script_learns_and_resumes_on_fewer_ranks(tmp_path):
    script = script_with("PipelineStage", "model-parallelism.md")
    before, after = losses(script, 4, tmp_path), losses(script, 2, tmp_path)
    assert after[-1] < after[0] < 0.7 * before[0]


def test_the_readme_s_script_steps_half_of_the_experts_on_each_rank(tmp_path):
    report = "print([len(optimizer.state[p]['exp_avg'].to_local()) for p in moedist.expert_parameters(model)])"
    (tmp_path / "script.py").write_text(ON_ONE_GPU * GPU + script_with("shard_experts", "../README.md") + report)
    assert printed_by(2, tmp_path / "script.py").count("[8, 8]") == 2


def test_the_benchmark_counts_bytes_and_checks_its_sums():
    sizes = "--tokens=200", "--hidden=1024", "--experts=4", "--top-k=4", "--repeats=1"
    table = re.findall(r"([\d,]+) +[\d.]+× +([\d.]+)", printed_by(2, "scripts/bench_exchange.py", *sizes))
    # Each token has two experts on the other rank. The rows' widths are those of docs/formats.md.
    rows = [2 * 4 * 2048, *(sent + 2048 + 2064 for sent in (2080 + 2048, 1056 + 1040, 608 + 1040, 608 + 592))]
    rows.append(1200 + 2096)
    assert [int(sent.replace(",", "")) for sent, _ in table] == pytest.approx(rows, abs=2)
    assert all(float(error) < 2**-8 for _, error in table[:-1]) and 0.01 < float(table[-1][1]) < 2**-5
