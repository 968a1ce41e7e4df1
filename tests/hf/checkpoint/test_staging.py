"""Saves that overlap or are killed. A copy of the folder from before a change to it is what a kill there leaves."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moedist
from tests.hf.models import tiny
from tests.hf.test_checkpoints import assert_same

staging = pytest.importorskip("moedist.hf.checkpoint.staging")
INDEX, TOKENIZER = "model.safetensors.index.json", {"tokenizer.json": "{}"}


def checkpoint(tag, shards, modelopt=False):
    """The text of each file, which no file of another `tag` has."""
    names = [f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1)]
    files = dict.fromkeys(names or ["model.safetensors"], tag) | ({"hf_quant_config.json": tag} if modelopt else {})
    config = {"tag": tag} | ({"quantization_config": {"quant_method": "modelopt"}} if modelopt else {})
    index = {INDEX: json.dumps({"tag": tag, "weight_map": dict(zip("abc", names, strict=False))})} if names else {}
    return files | {"config.json": json.dumps(config)} | index


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def save(folder, files):
    with staging.replacing(folder) as new:
        write(new, files)


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".")}


def hidden(folder):
    return {path.name for path in folder.glob(".*")} - {staging.LOCK}


@contextlib.contextmanager
def kills(folder):
    """Yield a list, which gets a copy of the folder from before each rename, deletion and new folder, and the end."""
    copies, busy = [], []

    def copy():
        busy.append(True)
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))
        busy.clear()

    def after_a_copy(function):
        return lambda *args, **options: (busy or copy(), function(*args, **options))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        yield copies
    copy()


PAIRS = [
    (checkpoint("old", 0), checkpoint("new", 2, modelopt=True)),
    (checkpoint("old", 2, modelopt=True), checkpoint("new", 2)),
    (checkpoint("old", 3, modelopt=True), checkpoint("new", 2, modelopt=True)),
]


@pytest.mark.parametrize(("old", "new"), PAIRS)
def test_a_kill_at_any_step_of_a_save_and_of_its_recovery_leaves_one_whole_checkpoint(old, new, tmp_path):
    with kills(folder := write(tmp_path / "run", old | TOKENIZER)) as killed:
        save(folder, new)
    found = []
    for left in killed:
        with kills(left) as killed_again:
            found.append(visible(staging.recovered(left)))
        assert all(visible(staging.recovered(each)) == found[-1] for each in killed_again)
    olds = found.count(old | TOKENIZER)
    assert 0 < olds < len(found) - 8 and found[olds:] == [new | TOKENIZER] * (len(found) - olds)


def test_a_save_after_a_kill_keeps_a_checkpoint_if_it_fails_and_leaves_nothing_hidden(tmp_path):
    (old, new), third = PAIRS[1], checkpoint("third", 1)
    with kills(folder := write(tmp_path / "run", old)) as killed:
        save(folder, new)
    for left in killed:
        with pytest.raises(OSError, match="full"), staging.replacing(left):
            raise OSError("full")
        assert visible(left) in (old, new) and not hidden(left)
        save(left, third)
        assert visible(left) == third and not hidden(left)


def as_the_release_saved(folder, new, order, id="0a1b2c3d"):
    """It took no lock, never recovered, and moved the files in the order of the folder's listing."""
    source, backup = write(folder / f".moedist-new-{id}", new), write(folder / f".moedist-old-{id}", {})
    for name in sorted(visible(folder).keys() - TOKENIZER, key=lambda name: name not in (INDEX, "model.safetensors")):
        os.rename(folder / name, backup / name)
    for name in [*sorted(new.keys() - {INDEX}, reverse=order), INDEX]:
        os.rename(source / name, folder / name)


@pytest.mark.parametrize("order", [False, True])
@pytest.mark.parametrize("new_files", ["kept", "deleted"])
@pytest.mark.parametrize(("old", "new"), PAIRS)
def test_what_the_release_s_killed_saves_left_is_recovered(old, new, new_files, order, tmp_path):
    with kills(folder := write(tmp_path / "run", old | TOKENIZER)) as killed:
        as_the_release_saved(folder, new, order)
    broken = [left for left in killed if not {INDEX, "model.safetensors"} & visible(left).keys()]
    for left in broken:
        if new_files == "deleted":  # as it did after an error that it could not undo
            shutil.rmtree(left / ".moedist-new-0a1b2c3d")
        with kills(left) as killed_again:
            staging.recovered(left)
        want = (new if new_files == "kept" else old) | TOKENIZER
        assert all(visible(staging.recovered(each)) == want for each in killed_again) and not hidden(left)
    assert len(broken) >= 5


def test_of_two_killed_saves_of_the_release_the_later_is_recovered(tmp_path):
    (old, new), third = PAIRS[1], checkpoint("third", 2)
    with kills(folder := write(tmp_path / "run", old)) as killed:
        as_the_release_saved(folder, new, False, "ffff")
    os.utime(killed[-3] / ".moedist-old-ffff", (0, 0))
    with kills(killed[-3]) as killed_again:
        as_the_release_saved(killed[-3], third, True, "0000")
    assert all(visible(staging.recovered(left)) == third for left in killed_again[2:])


def test_a_checkpoint_that_was_put_there_after_a_kill_stays(tmp_path):
    with kills(folder := write(tmp_path / "run", PAIRS[0][0])) as killed:
        as_the_release_saved(folder, PAIRS[0][1], False)
    left = next(each for each in killed if not visible(each))
    assert visible(staging.recovered(write(left, checkpoint("by hand", 0)))) == checkpoint("by hand", 0)


def test_errors_that_also_stop_the_undoing_lose_nothing(tmp_path, monkeypatch):
    (old, new), rename = PAIRS[1], os.rename
    for allowed in range(len(old) + len(new)):
        folder, calls = write(tmp_path / str(allowed), old), itertools.count()

        def failing(*args, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise PermissionError("read-only")
            rename(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", failing)
            with pytest.raises(PermissionError):
                save(folder, new)
            if allowed:
                with pytest.raises(ValueError, match="copy the folder with its hidden files"):
                    staging.recovered(folder)
        assert visible(staging.recovered(folder)) == (new if allowed else old)


def test_a_load_writes_nothing_to_a_whole_checkpoint(tmp_path):
    staging.recovered(write(tmp_path, PAIRS[0][0]))
    assert {path.name for path in tmp_path.iterdir()} == PAIRS[0][0].keys()


def test_a_second_save_and_a_load_wait_for_a_save_that_is_moving_its_files(tmp_path, monkeypatch):
    (old, first), second = PAIRS[1], checkpoint("second", 3)
    folder, rename, moving, go_on = write(tmp_path / "run", old), os.rename, threading.Event(), threading.Event()

    def pausing(source, target):
        if target == folder / INDEX and not moving.is_set():
            moving.set(), go_on.wait(60)
        rename(source, target)

    monkeypatch.setattr(os, "rename", pausing)
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(save, folder, first)]
        moving.wait(60)
        before = sorted(folder.rglob("*"))
        calls += threads.submit(save, folder, second), threads.submit(staging.recovered, folder)
        with pytest.raises(TimeoutError):
            calls[1].result(0.3)
        meanwhile = calls[2].done(), sorted(folder.rglob("*"))
        go_on.set()
    assert [call.result() for call in calls] == [None, None, folder] and meanwhile == (False, before)
    assert visible(folder) == second and not hidden(folder)


def test_a_load_that_a_save_overlaps_raises(tmp_path):
    folder = write(tmp_path / "run", PAIRS[1][0])
    with pytest.raises(RuntimeError, match="replaced the checkpoint"), staging.unchanged(folder):
        save(folder, PAIRS[1][1])


@pytest.mark.parametrize("late", [False, True])
def test_a_model_is_never_a_mixture_of_two_saves(late, tmp_path, monkeypatch):
    """The experts are read last, from files that are open by then."""
    old, new = tiny(device="cpu"), tiny(device="cpu", initializer_range=0.2)
    for each in (old, new):
        moedist.hf.convert(each)
    moedist.hf.save_pretrained(old, tmp_path)
    step = getattr(moedist.hf.load, name := "convert" if late else "Plan")

    def after_a_save(*args, **options):
        moedist.hf.save_pretrained(new, tmp_path)
        return step(*args, **options)

    monkeypatch.setattr(moedist.hf.load, name, after_a_save)
    with contextlib.nullcontext() if late else pytest.raises(RuntimeError, match="replaced the checkpoint"):
        assert_same(moedist.hf.from_pretrained(tmp_path).state_dict(), old.state_dict())


def _killed_before_the_index(_, folder):
    rename = os.rename
    os.rename = lambda *move: os.kill(os.getpid(), signal.SIGKILL) if move[1] == folder / INDEX else rename(*move)
    save(folder, PAIRS[1][1])


@pytest.mark.slow
def test_a_killed_process_does_not_keep_the_lock(tmp_path):
    folder = write(tmp_path / "run", PAIRS[1][0])
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="SIGKILL"):
        torch.multiprocessing.start_processes(_killed_before_the_index, (folder,), start_method="forkserver")
    assert INDEX not in visible(folder) and visible(staging.recovered(folder)) == PAIRS[1][1]


def test_a_model_loads_after_a_kill_at_any_step_of_its_export(tmp_path):
    moedist.hf.convert(model := tiny(device="cpu"))
    moedist.hf.save_pretrained(model, folder := tmp_path / "run")
    old = moedist.hf.from_pretrained(folder).state_dict()
    model.lm_head.weight.data += 1
    with kills(folder) as killed:
        moedist.hf.save_pretrained(model, folder, "modelopt")
    new, replaced = moedist.hf.from_pretrained(folder).state_dict(), []
    for left in killed:
        state = moedist.hf.from_pretrained(left).state_dict()
        replaced.append(torch.equal(state["lm_head.weight"], new["lm_head.weight"]))
        assert_same(state, new if replaced[-1] else old)
    assert replaced == sorted(replaced) and not replaced[0] and sum(replaced) > 10
