"""Sharded steps from recordings, at row and pair counts that change every time."""

from unittest import mock

import pytest
import torch

from moedist import Recipe
from moedist.runtime.replay import cache
from tests.parallel.problems import local_results, sharded_problem
from tests.ranks import on_ranks
from tests.sides import GPU, all_same, kernels, needs_triton


def replayed_and_plain(mesh, cases):
    import tests.conftest  # noqa: F401 (it repairs the interpreter)

    runs = []
    for recipe, exchange in cases:
        layer, x, dy = sharded_problem(mesh, recipe, [30, 30], sizes=(64, 32, 4, 2), exchange=exchange)

        def step(tokens):
            torch.manual_seed(tokens)
            return local_results(layer, x[:tokens], dy[:tokens])  # noqa: B023

        with kernels(replay=True):
            step(19)
            recordings = sum(map(len, cache.RECORDINGS.values()))
            got = step(27)
            assert sum(map(len, cache.RECORDINGS.values())) == recordings > 0
            for each in cache.RECORDINGS.values():
                each.clear()
            with mock.patch.object(cache, "REPLAY_DEVICES", set()):
                runs.append((got, step(27)))
    return runs


@needs_triton
@pytest.mark.slow
def test_new_counts_record_nothing_and_give_the_bits_of_plain_calls():
    cases = [(Recipe(matmul="fp8"), {})]
    if GPU:  # the interpreter takes long
        cases += [("bf16", {"chunks": 2, "return_bits": 8}), ("nvfp4", {"chunks": 2, "max_rows": 30, "max_pairs": 120})]
    assert all(all_same(*run) for runs in on_ranks(2, replayed_and_plain, cases) for run in runs)
