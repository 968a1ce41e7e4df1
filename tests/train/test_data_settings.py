"""`data.format`, what the start-up lines say of the files, and settings that contradict each other."""

import gzip
import tracemalloc

import numpy as np
import pytest

from moedist.train.data import corpus, text
from moedist.train.data.corpus import Corpus
from moedist.train.data.tokenizers import Tokenizer
from tests.train.corpora import content, data_settings, load

LINE = '{"text": "one document"}\n'


def encode(texts):
    return [list(each.encode()) for each in texts]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A folder with a file of each kind as the current one, and tokenizers that are named by their size."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpus, "load_tokenizer", lambda name: Tokenizer(encode, int(name or 256), 0, str(name)))
    (tmp_path / "shards").mkdir()
    for name in ("a.txt", "b.txt", "a.jsonl", "a.jl", "a.jsonl.00", "shards/a.jsonl", "shards/README.md"):
        (tmp_path / name).write_text(LINE)
    (tmp_path / "a.jsonl.01.gz").write_bytes(gzip.compress(LINE.encode()))
    for name in ("a.bin", "a.tokens"):
        np.arange(400, dtype="uint16").tofile(name)
    np.save("a.npy", np.arange(400, dtype="uint16"))
    np.save("high.npy", np.arange(300, 400, dtype="uint16"))
    np.save("low.npy", np.arange(256, dtype="uint16"))
    return tmp_path


def test_the_format_says_what_a_file_is(files):
    assert bytes(content("a.jl")) == bytes(content("a.jsonl", format="text")) == f"{LINE}\0".encode()
    assert bytes(content("a.jl", "a.jsonl.0*", "shards", format="jsonl")) == b"one document\n\0" * 4
    assert content("a.tokens", "a.npy", format="bin", token_dtype="uint16", vocab_size=400) == [*range(400)] * 2
    with pytest.raises(ValueError, match=r"01.gz is gzipped"):
        load("a.jsonl.01.gz", format="bin", token_dtype="uint8", vocab_size=256)
    with pytest.raises(ValueError, match=r"data.format='csv'.*jsonl"):
        load("a.jl", format="csv")


def test_the_description_says_how_the_files_were_read(files):
    assert load("a.jsonl.0*", "a.jsonl").description == (
        "read 2 files as plain text (.00 .01, UTF-8/16/32) and 1 file as JSON Lines (key 'text', UTF-8/16/32); "
        "held out the last 25%; tokens: bytes, in a vocabulary of 256"
    )
    assert load(
        "a.bin", validation_path=["a.txt"], token_dtype="uint16", encoding="cp1252", tokenizer="400"
    ).description == (
        "read 1 file as raw ids (uint16); held out 1 file as plain text (.txt, cp1252); "
        "tokens: 400, in a vocabulary of 400"
    )


@pytest.mark.parametrize(
    ("path", "needed", "unread"),
    [
        ("a.txt", {}, {"text_key": "body"}),
        ("a.txt", {}, {"token_dtype": "uint16"}),
        ("a.txt", {"validation_path": ["b.txt"]}, {"validation_fraction": 0.1}),
        (None, {}, {"encoding": "cp1252"}),
        (None, {}, {"format": "jsonl"}),
        (None, {}, {"validation_fraction": 0.1}),
        ("a.npy", {"vocab_size": 400}, {"encoding": "cp1252"}),
        ("a.npy", {"vocab_size": 400}, {"cache": "cache"}),
        ("a.npy", {"vocab_size": 400}, {"format": "bin"}),
        ("a.npy", {"vocab_size": 400}, {"token_dtype": "int32"}),
    ],
)
def test_a_setting_that_nothing_reads_is_noted_and_changes_nothing(files, path, needed, unread):
    want, got = (load(*filter(None, [path]), **given) for given in (needed, needed | unread))
    (note,) = got.notes
    assert note.startswith(f"data.{min(unread)}=") and "has no effect" in note
    assert want.notes == [] and got.fingerprint() == want.fingerprint()


def test_doubtful_files_are_read_and_noted(files):
    assert bytes(content("shards")) == f"{LINE}\0one document\n\0".encode()
    assert load("shards").notes == load("a.jsonl", validation_path=["shards"]).notes
    assert "README.md is read as data" in load("shards").notes[0]
    assert "holds the id 255, beyond the 200 of" in load("a.npy", tokenizer="200", vocab_size=400).notes[0]


@pytest.mark.parametrize(
    ("path", "given", "message"),
    [
        ("a.txt", {"vocab_size": 125}, "data.vocab_size=125 cannot hold the text, which has the byte 125"),
        ("high.npy", {"vocab_size": 400, "validation_path": ["a.txt"]}, "the id 399, and the text is read as bytes"),
        ("a.npy", {"tokenizer": "65537"}, "has 65,536 ids, and data.tokenizer=65537 has 65,537"),
        ("a.bin", {"token_dtype": "uint16", "vocab_size": 65537}, "has 65,536 ids, and data.vocab_size=65537"),
    ],
)
def test_a_contradiction_is_refused_unless_the_resumed_run_had_it(files, path, given, message):
    settings = data_settings(path, **given)
    for resumed in (None, data_settings()):
        with pytest.raises(ValueError, match=message):
            Corpus.load(settings, resumed)
    (note,) = Corpus.load(settings, resumed=settings).notes
    assert note.startswith("going on as the run was saved, though ")


def test_settings_that_agree_are_taken(files):
    for given in ({"vocab_size": 65536, "token_dtype": "uint16"}, {"tokenizer": "65536", "vocab_size": 65664}):
        assert content("a.npy", **given) == list(range(400))
    assert load("a.txt", "a.jsonl", "shards/README.md", vocab_size=320, encoding="utf-8").notes == []
    assert bytes(content("a.txt", vocab_size=126)) == f"{LINE}\0".encode()
    assert load("low.npy", vocab_size=320, validation_path=["a.txt"]).notes == []


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz"])
@pytest.mark.parametrize(("start", "message"), [('{"text": "', "the line has over 200,000"), ("[", "not an object")])
def test_an_overlong_json_line_is_refused_before_it_is_read(tmp_path, monkeypatch, name, start, message):
    monkeypatch.setattr(text, "LONGEST_JSON_LINE", 200_000)
    document = "a" * (text.PIECE - 10) + "\ufeff" + "b" * (200_000 - text.PIECE - 3)  # a BOM where a piece starts
    longest, pack = f'{{"text": "{document}"}}\n', gzip.compress if name.endswith("gz") else bytes
    (path := tmp_path / name).write_bytes(pack(longest.encode()))
    assert len(longest) == 200_001 and bytes(content(path)).decode() == f"{document}\n\0"
    path.write_bytes(pack((LINE + start).encode() + b"word " * 2**22))
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"{name}, line 2: {message}"):
        load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21
