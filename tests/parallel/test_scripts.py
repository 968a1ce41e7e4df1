"""The scripts of docs/distributed.md and the exchange's benchmark, on several ranks."""

import re

import pytest

from tests.processes import ROOT
from tests.ranks import printed_by
from tests.sides import GPU

ON_ONE_GPU = """
import os
from moedist.train.ranks import share_gpus
share_gpus(int(os.environ["RANK"]))
os.environ["LOCAL_RANK"] = "0"
"""


def losses(number, ranks, folder):
    script = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text(), re.DOTALL)[number]
    (folder / "script.py").write_text(ON_ONE_GPU * GPU + script)
    output = printed_by(ranks, folder / "script.py", CHECKPOINT=str(folder / "checkpoint"))
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.slow
def test_the_ddp_script_learns(tmp_path):
    first, *_, last = losses(0, 4, tmp_path)
    assert last < 0.7 * first


@pytest.mark.slow
def test_the_fsdp_script_learns_and_resumes_on_fewer_ranks(tmp_path):
    before, after = losses(1, 4, tmp_path), losses(1, 2, tmp_path)
    assert after[-1] < after[0] < 0.7 * before[0]
    assert after[0] == pytest.approx(before[-1], rel=0.1)


@pytest.mark.slow
def test_the_tensor_parallel_script_learns(tmp_path):
    scripts = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text(), re.DOTALL)
    first, *_, last = losses(["parallelize_module" in script for script in scripts].index(True), 4, tmp_path)
    assert last < 0.7 * first


def test_the_benchmark_counts_bytes_and_checks_its_sums():
    sizes = "--tokens=200", "--hidden=1024", "--experts=4", "--top-k=4", "--repeats=1"
    table = re.findall(r"([\d,]+) +[\d.]+× +([\d.]+)", printed_by(2, "scripts/bench_exchange.py", *sizes))
    # Each token has two experts on the other rank. The rows' widths are those of docs/formats.md.
    rows = [2 * 4 * 2048, *(sent + 2048 + 2064 for sent in (2080 + 2048, 1056 + 1040, 608 + 1040, 608 + 592))]
    rows.append(1200 + 2096)
    assert [int(sent.replace(",", "")) for sent, _ in table] == pytest.approx(rows, abs=2)
    assert all(float(error) < 2**-8 for _, error in table[:-1]) and 0.01 < float(table[-1][1]) < 2**-5
