"""A run on nodes that do not hold the same files."""

import contextlib
import shutil
import sys

import pytest

from moedist.train import loop
from tests.ranks import on_ranks
from tests.train.bases import SHORT, TEXT, own_ranks, save_base
from tests.train.runs import settings

HF = "model=hf", "model.name=./base", "recipe=bf16"
JOBS = HF, (*HF, "parallel=replicated"), ("model._target_=mine.Model",), ("model.gate._target_=mine.Gate",)


def _refusals(mesh, folder):
    node, found = folder / str(mesh.get_rank()), []
    sys.path.insert(0, str(node))
    with contextlib.chdir(node):
        for job in JOBS:
            with pytest.raises(loop.Stop) as stop:
                loop.train(settings(*SHORT, f"data.path={folder / 'text'}", "balance=none", *job), folder, own_ranks())
            found.append(str(stop.value))
    return found


@pytest.mark.slow
def test_all_ranks_name_what_the_second_node_lacks(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "text").write_text(TEXT)
    base = save_base(tmp_path / "0" / "base")
    (tmp_path / "0" / "mine.py").write_text("from tests.train.own import Gate, Model")
    shutil.copytree(base, tmp_path / "1" / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    first, second = on_ranks(2, _refusals, tmp_path)
    assert first == second
    assert all("safetensors" in each and str(tmp_path / "1" / "base") in each for each in first[:2])
    assert all("No module named 'mine'" in each for each in first[2:])
