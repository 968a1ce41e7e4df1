import fcntl
import json
import os
import pty
import re
import socket
import struct
import subprocess
import sys
import termios

import pytest

from moedist import Recipe
from moedist.train.watching.dashboards import check_dashboards
from moedist.train.watching.metrics import read_records
from moedist.train.watching.report import describe_layers
from tests.processes import ROOT, environment, torchrun
from tests.train.runs import BRIEF, TRAINER, run, settings

JOB = *BRIEF, "recipe=bf16", "steps=6"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f]")


def on_terminal(*arguments, size=(24, 100), **variables):
    """What a program writes to a terminal that is both its standard output and its standard error."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    variables = environment() | {"OMP_NUM_THREADS": "1", "TQDM_MININTERVAL": "0"} | variables
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    process, written = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, **streams), b""
    os.close(theirs)
    with pytest.raises(OSError):  # how Linux says that the other side has closed
        while True:
            written += os.read(ours, 4096)
    os.close(ours)
    assert process.wait() == 0, written.decode()
    return written.decode()


def screen(written):
    """The lines that stay on a terminal, where a carriage return writes over its line."""
    lines = []
    for line in written.split("\n"):
        lines.append("")
        for part in line.split("\r"):
            lines[-1] = part + lines[-1][len(part) :]
    return [line.rstrip() for line in lines]


@pytest.mark.slow
def test_torchrun_on_a_terminal_shows_one_bar_that_leaves_the_lines_whole(tmp_path):
    switch = "switch.step=4", "switch.recipe=nvfp4", "switch.four_over_six=on"
    written = on_terminal(*torchrun(2), *TRAINER, f"hydra.run.dir={tmp_path}", *JOB, *switch)
    assert re.search(r"step 3/6  50%\|.+\| \d\d:\d\d elapsed, \d\d:\d\d left", written)
    assert written.count("step 1/6") == 2  # when it opens, and again below the next line
    lines = screen(written)
    assert not any("elapsed" in line for line in lines) and "leaked" not in written
    assert [int(found[1]) for line in lines if (found := re.fullmatch(r"step +(\d)/6  .* tokens/s", line))] == [
        1,
        2,
        4,
        6,
    ]
    assert "switching to nvfp4 (four_over_six=True) at step 4" in lines


def test_a_terminal_that_does_not_know_its_size_gets_the_time_left_too():
    code = "from moedist.train.watching.terminal import with_progress_bar as bar; print(list(bar(range(3, 6), True)))"
    written = on_terminal("-c", code, size=(0, 0))
    assert re.search(r"step 4/5 .* \d\d:\d\d left", written) and screen(written)[0] == "[3, 4, 5]"


def test_a_log_has_plain_lines_that_name_the_recipe_and_the_balancing(tmp_path):
    done = run(2, tmp_path, *JOB, "recipe=nvfp4", "recipe.matmul=bf16", "steps=3")
    assert done.returncode == 0, done.stderr
    assert not CONTROL.search(done.stdout + done.stderr) and "elapsed" not in done.stdout + done.stderr
    assert "recipe nvfp4 (matmul=bf16), balancing with aux_loss=0.03\n" in done.stdout and "Recipe(" not in done.stdout


def test_defaults_go_unsaid():
    assert describe_layers(settings("balance=none").model, Recipe(name="mxfp4")) == "recipe mxfp4, no balancing"


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """The variables that keep W&B from its servers, and from the user's own settings and login."""
    pytest.importorskip("wandb")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    return folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "NETRC": str(tmp_path / "netrc")}


def tracked(folder):
    """The id, project, config, history and exit code of each offline W&B session in a run's directory, in order."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, payload, records = path.read_bytes(), 7, b"", []
        while at < len(data):  # LevelDB's log: blocks of 32 KiB, with parts of records behind headers of 7 bytes
            at += left if (left := -at % 2**15) < 7 else 0
            _, length, kind = struct.unpack_from("<IHB", data, at)
            payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                records, payload = [*records, Record.FromString(payload)], b""

        def values(items):
            return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}

        start, end = (next(getattr(each, kind) for each in records if each.HasField(kind)) for kind in ("run", "exit"))
        history = [values(each.history.item) for each in records if each.HasField("history")]
        yield start.run_id, start.project, values(start.config.update), history, end.exit_code


@pytest.mark.slow
def test_wandb_has_one_run_for_each_of_a_sweep_and_the_same_one_after_a_resume(tmp_path, offline):
    sweep = tmp_path / "sweep"
    done = run(2, sweep, "--multirun", *JOB, "seed=0,1", "wandb=on", WANDB_PROJECT="mine", **offline)
    assert done.returncode == 0, done.stderr
    assert not CONTROL.search(done.stdout + done.stderr)
    done = run(0, None, f"resume={sweep / '0'}", "steps=8", **offline)
    assert done.returncode == 0, done.stderr
    (first, later), (other,) = tracked(sweep / "0"), tracked(sweep / "1")
    assert first[0] == later[0] != other[0] and first[1] == later[1] == other[1] == "mine"
    assert [(each[2]["seed"], each[2]["steps"], each[4]) for each in (first, later, other)] == [
        (0, 6, 0),
        (0, 8, 0),
        (1, 6, 0),
    ]
    assert first[2]["recipe"]["name"] == "bf16" and first[2]["balance"]["aux_loss"] == 0.03
    for got, want in zip(first[3] + later[3], read_records(sweep / "0"), strict=True):
        assert {name: got[name] for name in want} == want
        assert (got["_step"], got["worst_load/layer_1"]) == (want["step"], want["worst_load"][1])


@pytest.mark.slow
def test_wandb_turned_on_later_gets_the_earlier_records_and_shows_a_failure(tmp_path, offline):
    assert run(0, tmp_path / "run", *JOB, "steps=2").returncode == 0
    done = run(0, None, f"resume={tmp_path / 'run'}", "steps=6", "wandb=true", "optimizer.lr=1e300", **offline)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    ((_, project, _, history, status),) = tracked(tmp_path / "run")
    assert (project, [each["step"] for each in history], status) == ("moedist", [1, 2], 1)


def test_wandb_without_a_login_is_refused_before_anything_is_written_or_sent(tmp_path, offline):
    with socket.create_server(("127.0.0.1", 0)) as server:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}"}
        done = run(0, tmp_path / "run", *JOB, "wandb=true", **offline | online)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert done.returncode == 1 and "wandb=true needs a login" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "run" / "settings.yaml").exists()


def test_wandb_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match="install moedist with the extra 'wandb'"):
        check_dashboards(settings("wandb=true"))
