"""Damaged checkpoints and token caches, and data that has changed under a run."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from moedist.train.checkpoints import checkpoint, checksums
from moedist.train.checkpoints.checkpoint import checkpoints_of, find_damage, verify
from moedist.train.checkpoints.resume import check_resumable, find_start
from moedist.train.data import blocks, tokens
from moedist.train.ranks import Ranks
from moedist.train.settings import CheckpointSettings
from moedist.train.stops import Stop
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE
from tests.train.corpora import content, load
from tests.train.runs import BRIEF, results, run, settings

RELEASED = Path(__file__).parents[1] / "release" / "11255d3" / "run"
FILES = ["__0_0.distcp", "__1_0.distcp", ".metadata", "progress.json", "settings.yaml"]
TEXT = "".join(f"line {number}\n" for number in range(9000))


def zero(path):
    data = path.read_bytes()
    start, size = len(data) // 2, min(4096, len(data) // 4)
    path.write_bytes(data[:start] + bytes(size) + data[start + size :])
    assert path.read_bytes() != data


def cut(path):
    os.truncate(path, path.stat().st_size * 9 // 10)


def offered(message):
    return shlex.split(str(message).partition("to go on from the last whole checkpoint, give ")[2].splitlines()[0])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "a.txt").write_text(TEXT)
    job = "steps=6", "checkpoint.every=2", "checkpoint.keep=3", "model.num_layers=1", "recipe=bf16"
    done = run(2, folder / "run", *BRIEF, *job, f"data.path={folder / 'a.txt'}")
    assert done.returncode == 0 and "read 1 file as plain text" in done.stdout, done.stderr
    return folder / "run"


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "my run")


@pytest.mark.parametrize("harm", [zero, cut, Path.unlink])
@pytest.mark.parametrize("name", [*FILES, "checksums.json"])
def test_damage_is_named_and_the_last_whole_checkpoint_is_offered(copy, name, harm):
    given, (first, second, last) = settings(f"resume={copy}"), checkpoints_of(copy)
    verify(last)
    harm(last / name)
    with pytest.raises(ValueError, match=f"{last} is damaged: {name} .*the last whole checkpoint is {second}"):
        verify(last)
    harm(second / name)
    with pytest.raises(Stop, match=f"{last} is damaged: {name} ") as refusal:
        find_start(given, copy)
    assert offered(refusal.value) == [f"resume={first}", f"hydra.run.dir={copy}"]
    assert find_start(settings(f"resume={first}"), copy).damaged == [second, last]
    with pytest.raises((ValueError, Stop), match=f"{last} is damaged: {name} ") as refusal:
        find_start(settings(f"resume={last}"), copy / "branch") if "distcp" in name else check_resumable(last)
    assert offered(refusal.value) == [f"resume={first}"]
    harm(first / name)
    with pytest.raises(Stop, match="there is no whole checkpoint"):
        find_start(given, copy)


@pytest.mark.parametrize(("name", "old", "new"), [("progress.json", ": 6", ": 5"), ("settings.yaml", "d: 0", "d: 1")])
def test_a_change_that_still_parses_is_damage(copy, name, old, new):
    path = checkpoints_of(copy)[-1] / name
    path.write_text(path.read_text().replace(old, new))
    assert f"{name} does not match its checksum" in find_damage(path.parent)


@pytest.mark.parametrize("harm", [zero, cut, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_damage_to_a_checkpoint_of_version_1_is_named_too(tmp_path, name, harm):
    path = shutil.copytree(checkpoints_of(RELEASED)[-1], tmp_path / "saved")
    verify(path)
    harm(path / name)
    with pytest.raises(ValueError, match=f"saved is damaged: .*{name}"):
        verify(path)


@pytest.mark.parametrize("harm", [zero, cut, Path.unlink])
def test_damage_to_the_run_s_own_settings_offers_its_checkpoint(copy, harm):
    harm(copy / "settings.yaml")
    with pytest.raises(ValueError, match=f"{copy}/settings.yaml is (damaged|missing)") as refusal:
        check_resumable(copy)
    resume, _ = offered(refusal.value)
    assert find_start(settings(resume), copy).checkpoint == checkpoints_of(copy)[-1]


def _found_by_ranks(mesh, path):
    read, crc32 = [], checksums._crc32
    checksums._crc32 = lambda file: read.append(file.name) or crc32(file)
    return find_damage(path, Ranks(mesh.get_rank(), 2, BEST_DEVICE)), [name for name in read if "distcp" in name]


def test_ranks_split_the_reading_and_all_learn_of_damage(copy):
    zero((last := checkpoints_of(copy)[-1]) / "__1_0.distcp")
    problem = find_damage(last)
    assert on_ranks(2, _found_by_ranks, last) == [(problem, ["__0_0.distcp"]), (problem, ["__1_0.distcp"])]


@pytest.mark.slow
def test_following_the_offer_in_place_repeats_the_run_and_keeps_the_damaged_checkpoint(copy, finished):
    zero((last := checkpoints_of(copy)[-1]) / "__1_0.distcp")
    last.with_suffix(".damaged").mkdir()
    before, refused = contents(last), run(2, None, f"resume={copy}")
    assert refused.returncode == 1 and refused.stderr.count("is damaged") == 1
    assert "/moedist/train/" not in refused.stderr  # no traceback but torchrun's own
    done = run(2, None, *offered(refused.stderr))
    assert done.returncode == 0 and "has changed" not in done.stdout, done.stderr
    assert results(copy) == results(finished) and contents(last.with_suffix(".damaged-2")) == before
    assert json.loads((copy / "metrics.discarded.jsonl").read_text())["step"] == 6
    assert contents(last)["__1_0.distcp"] == contents(checkpoints_of(finished)[-1])["__1_0.distcp"]


def test_the_offer_keeps_settings_that_changed_since_and_a_whole_checkpoint_is_not_passed_over(copy):
    first, second, last = checkpoints_of(copy)
    (path := copy / "settings.yaml").write_text(path.read_text().replace("lr: 0.004", "lr: 0.001"))
    cut(last / ".metadata")
    with pytest.raises(Stop) as refusal:
        find_start(settings(f"resume={copy}"), copy)
    given = settings(*offered(refusal.value)[:-1])
    start = find_start(given, copy)
    assert (start.checkpoint, given.optimizer.lr) == (second, 0.001)
    given = settings(f"resume={first}", f"config={path}")
    with pytest.raises(Stop, match="has checkpoints after"):
        find_start(given, copy)


@pytest.mark.parametrize(("damaged", "left"), [((), [2]), ((2,), [1, 2]), ((0, 1, 2), [0, 1, 2]), ((1, 2), [0, 1, 2])])
def test_pruning_keeps_the_last_whole_checkpoint(copy, damaged, left):
    before = checkpoints_of(copy)
    for number in damaged:
        zero(before[number] / "__0_0.distcp")
    checkpoint.prune(copy, CheckpointSettings(keep=1))
    assert checkpoints_of(copy) == [before[number] for number in left]


@pytest.mark.slow
def test_a_released_run_with_an_unread_setting_goes_on_and_then_notices_other_data(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    for path in folder.rglob("settings.yaml"):
        path.write_text(path.read_text().replace("text_key: text", "text_key: body"))
    for steps, text, changed in ((3, TEXT, False), (4, TEXT.upper(), True)):
        (tmp_path / "a.txt").write_text(text)
        done = run(0, None, f"resume={folder}", f"data.path={tmp_path / 'a.txt'}", f"steps={steps}")
        assert done.returncode == 0 and "data.text_key=body has no effect" in done.stdout, done.stderr
        assert ("the data has changed in content" in done.stdout) == changed
    assert [record["step"] for record in results(folder)] == [1, 2, 3, 4]


@pytest.mark.parametrize("harm", [zero, cut, Path.unlink, lambda path: os.truncate(path, 4 * blocks.BLOCK)])
@pytest.mark.parametrize("suffix", [".bin", ".crc"])
def test_a_damaged_cache_is_named_and_made_anew(tmp_path, capsys, suffix, harm):
    (path := tmp_path / "a.txt").write_text(TEXT)
    cache = load(path).training.spans[0].path
    harm(cache.with_suffix(suffix))
    named = cache.exists()
    assert bytes(content(path)).decode() == f"{TEXT}\0"
    assert (f"{cache} is damaged" in capsys.readouterr().err) == named


def test_damage_that_a_start_does_not_sample_stops_the_read_that_meets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "WHOLE_UP_TO", 2)
    monkeypatch.setattr(blocks, "SAMPLED", 2)
    (path := tmp_path / "a.txt").write_text(TEXT)
    zero(cache := load(path).training.spans[0].path)
    span = load(path).training.spans[0]
    assert bytes(span.read(blocks.BLOCK - 5, 10).tolist()).decode() == TEXT[blocks.BLOCK - 5 :][:10]
    with pytest.raises(ValueError, match=f"{cache} is damaged near byte 32,768; resume the run"):
        span.read(len(TEXT) // 2, 10)
    assert bytes(content(path)).decode() == f"{TEXT}\0"


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    def of_text(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return load(tmp_path / name).fingerprint()

    def of_tokens(name, ids):
        np.save(tmp_path / name, ids)
        return load(tmp_path / name, vocab_size=999).fingerprint()

    assert of_text("a.txt", TEXT) == of_text("b.md", TEXT, "utf-16") != of_text("a.txt", TEXT.replace("4500", "4501"))
    ids = np.random.default_rng(0).integers(998, size=300_001)
    want = of_tokens("a.npy", ids)
    assert of_tokens("b.npy", ids.astype("uint16")) == want
    for place in (0, 56_250, 112_499, 224_999, 225_000, 300_000):
        assert of_tokens("a.npy", ids + (np.arange(len(ids)) == place)) != want


def test_the_fingerprint_of_a_huge_token_file_reads_a_bounded_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "FINGERPRINTED", 2**20)
    with open(path := tmp_path / "sparse.bin", "wb") as file:
        file.truncate(2**38)
    corpus, counts, read = load(path, token_dtype="uint16", vocab_size=9), [], tokens.Span.read
    monkeypatch.setattr(tokens.Span, "read", lambda *given: counts.append(given[2]) or read(*given))
    before = corpus.fingerprint()
    assert sum(counts) == 2**20
    np.memmap(path, "uint16", "r+", 2**38 - 2)[0] = 1
    assert corpus.fingerprint() != before
