"""What users stored with a release still opens whole, and training goes on from it as it did then."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import moedist
from tests.ranks import on_ranks
from tests.release.write import CONFIG, EXPORTS, TEXT, batch, sgd, token_ids, train_step, whole
from tests.sides import BEST_DEVICE, GPU, all_same, error, within
from tests.train.runs import results, run

RELEASE = Path(__file__).with_name("11255d3")
EXPECTED = torch.load(RELEASE / "expected.pt")
# Another processor sums in another order, which can flip a bf16 rounding or a 4-bit code. Other weights give about 1.
LIMIT = 0.02


def two_steps(layer, optimizer):
    return [train_step(layer, optimizer, seed) for seed in (1, 2)]


def assert_same_steps(got, want):
    assert all(within(LIMIT, *step) for step in zip(got, want, strict=True))


def test_a_state_dict_loads_and_trains_on():
    layer, stored = moedist.MoE(CONFIG), torch.load(RELEASE / "state_dict.pt")
    layer.load_state_dict(stored)
    assert list(layer.state_dict()) == list(stored) and all_same(layer.state_dict().values(), stored.values())
    assert_same_steps(two_steps(layer, sgd(layer)), EXPECTED["steps"])


def test_a_pickled_module_opens_with_its_config_and_counts_and_trains_on():
    layer = torch.load(RELEASE / "module.pt", weights_only=False)
    assert layer.config == layer.experts.config == CONFIG
    assert moedist.balance_stats(layer)[""].tokens_per_expert.sum() == 2 * 6 * 2
    assert_same_steps(two_steps(layer, sgd(layer)), EXPECTED["steps"])


def test_a_pickled_module_takes_the_functions_on_whole_models():
    layer, x = torch.load(RELEASE / "module.pt", weights_only=False), batch(1)
    with moedist.reuse_weights(layer), moedist.record_routing(layer) as bitmaps:
        y = layer(x)
    torch.compiler.reset()
    with moedist.replay_routing(layer, bitmaps):
        assert error(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y) < 1e-5
    assert error(moedist.freeze(layer)(x), EXPECTED["frozen"]) < 1e-5


def test_frozen_weights_open_from_a_state_dict_and_from_a_pickle():
    layer, stored = moedist.freeze(moedist.MoE(CONFIG)), torch.load(RELEASE / "frozen_state_dict.pt")
    layer.load_state_dict(stored)
    for module in (layer, torch.load(RELEASE / "frozen_module.pt", weights_only=False)):
        assert list(module.state_dict()) == list(stored) and all_same(module.state_dict().values(), stored.values())
        assert error(module(batch(1)), EXPECTED["frozen"]) < 1e-5


def _resumed(mesh):
    layer = moedist.MoE(CONFIG, BEST_DEVICE)
    if mesh is not None:
        moedist.shard_experts(layer, mesh)
    optimizer = sgd(layer)
    dcp.load({"run": moedist.TrainingState(layer, optimizer)}, checkpoint_id=RELEASE / "training_state")
    momenta = [optimizer.state[parameter]["momentum_buffer"] for parameter in layer.parameters()]
    return [whole(value) for value in (*layer.state_dict().values(), *momenta)], two_steps(layer, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_training_state_with_shards_trains_on_with_two_ranks_or_one():
    """One rank, or a GPU, rounds y otherwise, and so gives dy other codes. There only the outputs can be compared."""
    alone, want = _resumed(None), EXPECTED["sharded steps"]
    for state, steps in (alone, *on_ranks(2, _resumed)):
        assert all_same(state, alone[0])
        assert within(LIMIT, [step[0] for step in steps], [step[0] for step in want])
    if not GPU:
        assert_same_steps(steps, want)


def test_a_trainer_s_run_goes_on(tmp_path):
    shutil.copytree(RELEASE / "run", tmp_path / "run")
    (tmp_path / "corpus.txt").write_text(TEXT)
    done = run(0, tmp_path / "run", f"resume={tmp_path / 'run'}", f"data.path={tmp_path / 'corpus.txt'}", "steps=4")
    assert done.returncode == 0, done.stderr
    got, want = results(tmp_path / "run"), [json.loads(line) for line in EXPECTED["records"].splitlines()]
    assert [record["step"] for record in got] == [1, 2, 3, 4]
    assert [record["loss"] for record in got] == pytest.approx([record["loss"] for record in want], rel=1e-3)


@pytest.mark.parametrize("format", EXPORTS)
def test_an_export_loads_and_trains_on(format):
    pytest.importorskip("transformers")
    model, want = moedist.hf.from_pretrained(RELEASE / format), EXPECTED[format]
    assert all_same([model.state_dict()[name] for name in want["state"]], want["state"].values())
    output = model(token_ids(), labels=token_ids())
    assert error(output.logits, want["logits"]) < LIMIT
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert model(token_ids(), labels=token_ids()).loss < output.loss
