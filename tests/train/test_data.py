import gzip
import json
import os
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from moedist.train.data.corpus import Corpus, micro_batches
from moedist.train.data.files import stdlib_files
from moedist.train.data.text import PIECE
from moedist.train.ranks import Ranks
from moedist.train.stops import Stop
from tests.train.corpora import content, load, tokens_of
from tests.train.runs import figures, run, settings

TEXTS = ["Grüße, 世界 🙂\n\n  indented\n", "the second document\n"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
SAVED = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").replace("\\n", "\\r\\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("}\n", "}\n\t\n") + "\n\n").encode(),
    "no last line end": lambda text: text[:-1].encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
}


def draw(windows, count):
    return windows.read(windows.choose(count, 0))


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["my notes.txt", "my notes.JSONL", "notes.jsonl.gz"])
def test_a_file_gives_the_same_tokens_however_it_was_saved(tmp_path, name, saved):
    text, documents = (TEXTS[0], TEXTS[:1]) if name.endswith("txt") else (LINES, TEXTS)
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(SAVED[saved](text)))
    assert bytes(content(tmp_path / name)).decode() == "".join(f"{each}\0" for each in documents)


def test_long_lines_lose_nothing(tmp_path):
    text = " " * PIECE + "a" * (PIECE - 1) + "\n\n" + "é" * PIECE + "\n" + "b" * PIECE
    (tmp_path / "a.txt").write_text(text, newline="\r\n")
    assert bytes(content(tmp_path / "a.txt")).decode() == text + "\n\0"


def test_folders_patterns_and_held_out_files(tmp_path, monkeypatch):
    for name in ("b [1]/z.txt", "a.md", "c.txt", ".hidden/x.txt", ".DS_Store"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert bytes(content(tmp_path)) == b"a.md\n\0b [1]/z.txt\n\0c.txt\n\0"
    assert bytes(content(tmp_path / "**" / "*.txt", tmp_path / "b [1]")) == b"b [1]/z.txt\n\0c.txt\n\0"
    monkeypatch.chdir(tmp_path / "b [1]")
    assert bytes(content("*.txt")) == b"b [1]/z.txt\n\0"
    (tmp_path / ".link").symlink_to(tmp_path)
    corpus = load(tmp_path / ".link", validation_path=["."])
    assert (bytes(tokens_of(corpus.training)), bytes(tokens_of(corpus.validation))[:5]) == (
        b"a.md\n\0c.txt\n\0",
        b"b [1]",
    )


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "line 1: the file is empty"),
        ("a.jsonl", b'\xef\xbb\xbf\r\n{"text": " "}\n', "line 1: the file is empty or blank"),
        ("a.txt", b"fine\n" * 5000 + b"caf\xe9\n", "line 5001: this is not utf-8 text"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: this is not utf-16 text"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0", "line 1: this is not utf-8 text"),
        ("a.txt.gz", b"plain", "line 1: cannot be read"),
        ("a.txt.gz", gzip.compress(b"cut short\n" * 9)[:-9], r"line \d+: cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: no key 'text'; set data.text_key to one of body"),
        ("a.jsonl", b'{"text": null}\n', "line 1: 'text' is null"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "line 1: 'text' holds half a surrogate pair"),
        ("a.jsonl", b'{"text": ' + b"[" * 200000, "line 1: (cannot be read|not JSON)"),
        ("a.txt", b"caf\xe9", "line 1: .*data.encoding applies to every file"),
        ("a.json", b'[{"text": "a"}]\n', "line 1: not an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_leaves_nothing_in_the_cache(tmp_path, name, data, message):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "0 good.txt").write_text("good text\n")
    (tmp_path / "texts" / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"texts/{name}, {message}"):
        load(tmp_path / "texts", cache=str(tmp_path / "cache"))
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} <= {".lock"}


def test_the_advice_of_those_errors_works(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"body": "caf\xe9 noir"}\n')
    (tmp_path / "empty.txt").touch()
    assert bytes(content(tmp_path, encoding="cp1252", text_key="body", skip_empty=True)).decode() == "café noir\n\0"
    with pytest.raises(ValueError, match=f"the validation part of {tmp_path} has 3 tokens, and no sequence of 5"):
        load(tmp_path, encoding="cp1252", text_key="body", skip_empty=True, sequence_length=4)
    (tmp_path / "gone.txt").symlink_to("nowhere")
    with pytest.raises(ValueError, match=r"gone\.txt, line 1: cannot be read"):
        load(tmp_path)


def test_tokens_are_made_once_and_again_after_a_change(tmp_path):
    (path := tmp_path / "a.txt").write_text("some text\n")
    first, again = (load(path).training.spans[0].path.stat() for _ in range(2))
    assert (first.st_ino, first.st_mtime_ns) == (again.st_ino, again.st_mtime_ns)
    path.write_text("other text\n")
    assert bytes(content(path)) == b"other text\n\0"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        path.write_text("OTHER text\n")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bytes(content(path)) == b"OTHER text\n\0"


@pytest.mark.parametrize("line", ["word " * 20 + "\n", "no line end ", json.dumps({"text": "word " * 400}) + "\n"])
def test_memory_does_not_grow_with_the_text(tmp_path, line):
    peaks = []
    for megabytes in (5, 20):
        path = tmp_path / f"{megabytes}.{'jsonl' if line[0] == '{' else 'txt'}"
        path.write_text(line * (megabytes * 2**20 // len(line)))
        tracemalloc.start()
        draw(load(path, sequence_length=128).training, 64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] and peaks[1] < 2**23


def test_a_token_file_larger_than_memory_is_read_in_place(tmp_path):
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.truncate(2**38)
    corpus = load(tmp_path / "sparse.bin", token_dtype="uint16", vocab_size=9, sequence_length=2048)
    assert corpus.training.tokens + corpus.validation.tokens == 2**37
    assert draw(corpus.validation, 64).shape == (64, 2049)


def test_windows_cover_each_token_file_and_cross_neither_files_nor_the_split(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10, dtype=">i4").reshape(2, 5))
    np.save(tmp_path / "b.npy", np.arange(10, 12, dtype="uint8"))
    np.arange(12, 24, dtype="uint16").tofile(tmp_path / "c.bin")
    corpus = load(tmp_path, token_dtype="uint16", vocab_size=24, sequence_length=3)
    for windows, starts in ((corpus.training, {*range(7), 12, 13, 14}), (corpus.validation, {18, 19, 20})):
        drawn = draw(windows, 300)
        assert set(drawn[:, 0].tolist()) == starts and (np.diff(drawn) == 1).all()


def test_bad_token_files(tmp_path):
    np.arange(401, dtype="uint16").tofile(tmp_path / "a.bin")
    np.arange(401, dtype="uint32").tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "floats.npy", np.zeros(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "floats.npy").read_bytes()[:-1])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "a.txt").write_text("text")
    for name, given, message in (
        ("a.bin", {"vocab_size": None}, "set data.vocab_size"),
        ("a.bin", {}, "set data.token_dtype"),
        ("a.bin", {"token_dtype": "uint32"}, "no whole number of uint32"),
        ("wide.bin", {"token_dtype": "uint16"}, "0 for every other uint16 token"),
        ("a.bin", {"token_dtype": "uint16", "vocab_size": 9}, "token 9: 9 is outside"),
        ("floats.npy", {}, "floats.npy holds float64"),
        ("cut.npy", {}, "cut.npy is not a whole"),
        ("empty.npy", {}, "empty.npy is empty"),
        ("a.*", {}, "a.txt is not"),
    ):
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name, **{"vocab_size": 401} | given)
    corpus = load(tmp_path / "a.bin", token_dtype="uint16", vocab_size=400, sequence_length=100)
    with pytest.raises(Stop, match=re.escape("a.bin, token 400: 400 is outside the vocabulary of 400")):
        micro_batches(corpus.validation, settings(), Ranks(0, 1, torch.device("cpu")), 0)


@pytest.mark.slow
def test_a_named_tokenizer_gives_its_own_ids_and_trains(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    rules = tokenizers.ByteLevelBPETokenizer()
    rules.train_from_iterator(TEXTS * 2, vocab_size=300, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=rules._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(folder := tmp_path / "my tokenizer")
    (path := tmp_path / "my texts.jsonl").write_text(LINES * 200)
    want = [each for text in TEXTS for each in (*tokenizer.encode(text), tokenizer.eos_token_id)]
    assert content(path, tokenizer=str(folder)) == want * 200 and max(want) > 255
    with pytest.raises(ValueError, match=f"at least the tokenizer's {len(tokenizer)}"):
        load(path, tokenizer=str(folder), vocab_size=256)
    transformers.GPT2Config().save_pretrained(tmp_path / "no tokenizer")
    with pytest.raises(ValueError, match=r"no tokenizer (has no vocabulary|cannot be loaded)"):
        load(path, tokenizer=str(tmp_path / "no tokenizer"))
    data = f"data.path={path}", f"data.tokenizer={folder}", "data.sequence_length=16", "data.batch_size=8"
    done = run(2, tmp_path / "run", *data, "steps=30", "recipe=bf16")
    assert figures(done, "validation loss")[0] < 0.5 and "nats per token" in done.stdout


def test_the_built_in_corpus_is_split_by_file_and_batches_do_not_depend_on_the_ranks(monkeypatch):
    monkeypatch.setattr(Ranks, "gather", lambda _, value: [value])
    given, (training, validation) = settings(), stdlib_files()
    corpus = Corpus.load(given.data)
    assert not set(training) & set(validation)
    assert corpus.training.tokens == pytest.approx(sum(path.stat().st_size for path in training), rel=1e-3)
    assert 0.01 < corpus.validation.tokens / corpus.training.tokens < 0.15

    def batch(rank, count, parts, step=1):
        ranks = Ranks(rank, count, torch.device("cpu"))
        return torch.cat(micro_batches(corpus.training, replace(given, accumulation_steps=parts), ranks, 0, step))

    assert torch.equal(torch.cat([batch(rank, 3, 2) for rank in range(3)]), batch(0, 1, 1))
    assert not torch.equal(batch(0, 1, 1, step=2), batch(0, 1, 1))
