"""The table of `scripts/bench_kernels.py --tables gemm`, at sizes that the interpreter can run."""

import importlib

import pytest

from tests.processes import ROOT
from tests.sides import kernels, without_tma


@pytest.fixture
def gemms(monkeypatch):
    with without_tma(), kernels():
        monkeypatch.syspath_prepend(ROOT / "scripts")
        module = importlib.import_module("harness.bench.gemms")
        for name, value in {"GROUPS": 2, "ROWS": 256, "WEIGHTS": {"up": (256, 128)}}.items():
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(module, "milliseconds", lambda steps, _: {"ours": 2.0, "plain": 1.0})
        yield module


def test_each_gemm_agrees_with_the_plain_kernel(gemms, capsys):
    gemms.gemm_table("cpu")
    heading, _, *rows = capsys.readouterr().out.splitlines()
    assert "pointers" in heading and len(rows) == 7 and all("0.50×" in row for row in rows)


def test_results_that_differ_end_the_run(gemms, monkeypatch):
    right = gemms.k_grouped_gemm
    monkeypatch.setattr(gemms, "GROUPS", 1)
    monkeypatch.setattr(gemms, "k_grouped_gemm", lambda *args: right(*args).roll(1))
    with pytest.raises(SystemExit, match="differ in: bf16, up, wgrad of tiles; bf16, up, wgrad of rows; e4m3"):
        gemms.gemm_table("cpu")
