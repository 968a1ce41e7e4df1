import json
import re
import socket

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moedist.train import plot
from moedist.train.watching.metrics import read_records
from tests.processes import output_of, start
from tests.train.runs import BRIEF, QUICK, figures, results, run


@pytest.mark.slow
def test_two_ranks_learn_as_one_does_and_nvfp4_follows_bf16(tmp_path):
    two = run(2, tmp_path / "two", "--multirun", "recipe=bf16,NVFP4", "accumulation_steps=2", *QUICK)
    one = run(0, tmp_path / "one", "recipe=bf16", *QUICK)
    (bf16, nvfp4), (alone,) = figures(two, "validation loss"), figures(one, "validation loss")
    assert bf16 < 0.6 * figures(one, "loss")[0]
    assert bf16 == pytest.approx(alone, rel=0.02)
    assert nvfp4 == pytest.approx(bf16, rel=0.02)
    wide, narrow = figures(two, "bytes on the wire")
    assert 0 < narrow < 0.8 * wide
    assert figures(one, "bytes on the wire") == [0]
    assert figures(one, "tokens per second")[0] > 0
    assert figures(one, "by layer:")[0] >= 1
    assert sorted(path.name for path in (tmp_path / "two").iterdir()) == ["0", "1", "multirun.yaml"]
    assert [results(tmp_path / "two" / job)[-1]["recipe"] for job in "01"] == ["bf16", "nvfp4"]


@pytest.mark.slow
def test_two_agents_on_loopback_train_as_two_nodes_and_as_one_node_would(tmp_path):
    job = *BRIEF, "steps=12", "log_every=4", "model.exchange.chunks=2"
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launch = "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", *master
    trainer = "-m", "moedist.train", f"hydra.run.dir={tmp_path}/two/${{now:%S.%f}}", *job
    agents = [start(*launch, f"--node-rank={n}", *trainer, NCCL_HOSTID=f"node-{n}", **loopback) for n in range(2)]
    first, second = map(output_of, agents)
    assert run(2, tmp_path / "one", *job).returncode == 0
    (folder,) = (tmp_path / "two").iterdir()
    two_nodes = results(folder)
    assert two_nodes == results(tmp_path / "one")
    assert len(two_nodes) == 4 and two_nodes[-1]["loss"] < two_nodes[0]["loss"]
    assert "2 × " in first and "loss" not in second


@pytest.mark.slow
def test_every_placement_takes_the_same_steps(tmp_path):
    job = *BRIEF, "steps=3", "log_every=1", "data.batch_size=16", "accumulation_steps=2", "checkpoint=off"
    job += "recipe.gradient_rounding=nearest", "balance=bias", "model.shared_intermediate_size=32"
    sweeps = {
        "sharded": ("parallel=expert,fsdp", "parallel.replicas=1,2"),
        "whole": ("parallel=replicated", "parallel.fsdp=false,true"),
    }
    for name, sweep in sweeps.items():
        done = run(4 if name == "sharded" else 2, tmp_path / name, "--multirun", *sweep, *job)
        assert done.returncode == 0, done.stderr
    assert run(0, tmp_path / "alone", *job).returncode == 0
    want, folders = results(tmp_path / "alone"), list(tmp_path.glob("*/[0-9]"))
    assert len(folders) == 6 and not list(tmp_path.rglob("checkpoints"))
    for got in map(results, folders):
        for name, limit in (("loss", 2e-3), ("grad_norm", 2e-2)):
            assert [each[name] for each in got] == pytest.approx([each[name] for each in want], rel=limit)
    assert [results(folder)[-1]["wire_bytes"] > 0 for folder in folders] == ["sharded" in f.parts for f in folders]


@pytest.mark.slow
def test_checkpointed_and_compiled_layers_take_the_same_steps(tmp_path):
    job = *BRIEF, "steps=2", "log_every=1", "accumulation_steps=2", "balance=bias", "quantization_error_every=2"
    assert run(2, tmp_path / "plain", *job).returncode == 0
    job += ("activation_checkpointing=true",)
    assert run(2, tmp_path / "again", *job).returncode == 0
    plain, again = results(tmp_path / "plain"), results(tmp_path / "again")
    assert again[-1]["wire_bytes"] > plain[-1]["wire_bytes"]
    assert [each | {"wire_bytes": 0} for each in again] == [each | {"wire_bytes": 0} for each in plain]

    graphs = tmp_path / "graphs"
    done = run(2, tmp_path / "compiled", *job, "compile=true", TORCHINDUCTOR_CACHE_DIR=str(graphs))
    assert done.returncode == 0, done.stderr
    got = results(tmp_path / "compiled")
    assert list(graphs.rglob("*.py")) and len(got[-1]["quantization_error"]) == 2
    assert [each["loss"] for each in got] == pytest.approx([each["loss"] for each in plain], rel=2e-3)


@pytest.mark.slow
def test_the_auxiliary_loss_and_the_bias_each_even_out_a_load_that_is_uneven_without_them(tmp_path):
    small = "recipe=bf16", "steps=120", "log_every=40", "model.num_layers=1", "model.num_experts=8"
    done = run(0, tmp_path, "--multirun", "balance=none,aux_loss,bias", *QUICK, *small)
    neither, auxiliary, bias = figures(done, "expert load +busiest over mean, by layer:")
    assert max(auxiliary, bias) < 1.5 < 2 < neither
    assert len(figures(done, "aux_loss(?= +0)")) == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.num_experts=5", "model.num_experts=5 must be a multiple of 2"),
        ("+model.topk=3", "model.topk is not a setting; use model.top_k"),
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
        ("seed=0,1", "Ambiguous value for argument 'seed=0,1'"),
    ],
)
def test_a_bad_setting_is_reported_once_and_by_no_rank_s_traceback(tmp_path, override, message):
    done = run(2, tmp_path, override, fresh=override == "model.num_experts=5")
    assert done.returncode != 0
    assert done.stderr.count(message) == 1
    assert not re.search(r'File ".*(moedist/train|hydra)/', done.stderr)
    assert not (tmp_path / "settings.yaml").exists()


def test_a_primary_config_of_the_user_s_own_is_read_as_typed(tmp_path):
    text = "defaults: [train, _self_]\nrecipe: BF16\nsteps: 1e0\ntensorboard: off\ndata: {batch_size: 2}\n"
    (tmp_path / "mine.yaml").write_text(text)
    done = run(0, tmp_path / "run", "--config-dir", str(tmp_path), "--config-name", "mine", "model=TINY")
    assert done.returncode == 0, done.stderr
    assert [(each["step"], each["recipe"], each["tokens"]) for each in results(tmp_path / "run")] == [(1, "bf16", 256)]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two seeds, each in bf16 and in nvfp4, that end in mxfp4."""
    folder = tmp_path_factory.mktemp("a sweep (é)")
    logs = "validate_every=4", "quantization_error_every=4", "tensorboard=on", "balance.capacity_factor=1"
    switch = "switch.step=5", "switch.recipe=MXFP4", "model.bf16_layers=0", "steps=6"
    done = run(0, folder, "--multirun", "recipe=bf16,nvfp4", "seed=0,1", *BRIEF, *logs, *switch)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
def test_records_follow_the_recipe_and_reach_tensorboard(sweep):
    records = read_records(sweep / "2")
    assert [(each["step"], each["recipe"]) for each in records] == [(n, "nvfp4") for n in (1, 2, 4)] + [(6, "mxfp4")]
    assert [sum(each["expert_tokens"][1]) for each in records] == [12 * 32 * 2 * steps for steps in (1, 1, 2, 2)]
    assert all(0 < each["dropped"] < 1 and each["tokens_per_second"] > 0 for each in records)
    (kept, nvfp4), (still_kept, mxfp4) = (each["quantization_error"] for each in records[2:])
    assert kept == still_kept == 0 and 0.02 < nvfp4 < mxfp4 < 0.4
    assert ["quantization_error" in each for each in read_records(sweep / "0")] == [False, False, False, True]
    board = EventAccumulator(str(sweep / "2" / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("loss")] == [
        (each["step"], pytest.approx(each["loss"])) for each in records
    ]
    assert [event.value for event in board.Scalars("quantization_error/layer_1")] == pytest.approx([nvfp4, mxfp4])


def test_measuring_does_not_change_a_run(sweep, tmp_path):
    quiet = "validate_every=off", "quantization_error_every=off", "tensorboard=off", "checkpoint.every=1"
    assert run(0, tmp_path, f"config={sweep / '2' / 'settings.yaml'}", *quiet).returncode == 0
    got, want = results(tmp_path)[-1], results(sweep / "2")[-1]
    assert got | {"quantization_error": want["quantization_error"]} == want


def test_the_plot_groups_seeds_and_pairs_them_with_the_reference(sweep, tmp_path, capsys):
    plot.main([str(sweep), "--output", str(tmp_path / "new" / "curves.png")])
    _, _, bf16, nvfp4 = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[:4])
    losses = [read_records(sweep / job)[-1]["validation_loss"] for job in "0123"]
    assert bf16[:3] == ["| bf16", "2", "6"] and bf16[3].startswith(f"{(losses[0] + losses[1]) / 2:.4f} ± ")
    assert nvfp4[5] == f"{100 * (losses[2] / losses[0] - 1):+.2f} {100 * (losses[3] / losses[1] - 1):+.2f} |"
    colors = {color for _, color in Image.open(tmp_path / "new" / "curves.png").convert("RGB").getcolors(2**20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colors  # matplotlib's first two


def test_the_plot_takes_a_run_that_is_still_writing_and_names_what_is_no_run(sweep, tmp_path, capsys):
    (tmp_path / "settings.yaml").write_text((sweep / "0" / "settings.yaml").read_text())
    with pytest.raises(SystemExit, match=f"{tmp_path} holds no metrics.jsonl"):
        plot.main([str(tmp_path)])
    (tmp_path / "metrics.jsonl").write_text(json.dumps(read_records(sweep / "0")[0]) + '\n{"step": 2, "lo')
    plot.main([str(tmp_path), str(sweep), "-o", str(tmp_path / "curves.svg")])
    assert str(sweep / "0") in (tmp_path / "curves.svg").read_text()
    assert "| bf16 | 1; 0 did not get there | 6 |" in capsys.readouterr().out
