import json
import os
import sys

import numpy as np
import pytest

from moedist.train.data.parquet import parquet_texts
from tests.train.corpora import content, data_settings, load, tokens_of

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
TEXTS = [f"Grüße {number}\r\n\n  世界" for number in range(150)]
WANT = "".join(f"Grüße {number}\n\n  世界\n\0" for number in range(150)).encode()


def write(path, columns=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"id": range(150), "text": TEXTS}), path, **options)
    return path


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_rows_give_the_tokens_of_the_same_json_lines(tmp_path, kind):
    write(path := tmp_path / "my rows.PARQUET", {"id": range(150), "a.b": pa.array(TEXTS, kind)}, row_group_size=70)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    assert bytes(content(path, text_key="a.b")) == bytes(content(tmp_path / "a.jsonl")) == WANT
    assert bytes(content(path.rename(tmp_path / "rows.pq"), text_key="a.b", format="parquet")) == WANT


def test_a_null_is_named_or_skipped(tmp_path):
    path = write(tmp_path / "a.parquet", {"text": [*TEXTS[:100], None, "", *TEXTS[100:]]}, row_group_size=70)
    with pytest.raises(ValueError, match=r"a.parquet, row 101: 'text' is null; data.skip_empty=true"):
        load(path)
    (tmp_path / "b.parquet").touch()
    assert bytes(content(tmp_path, skip_empty=True)) == WANT


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": [1], "body": ["a"]}, ": there is no column 'text'; set data.text_key to one of body$"),
        ({"text": [["a"]], "body": ["a"]}, ": the column 'text' holds list<.*one of body$"),
        ({"text": [b"a"]}, r": the column 'text' holds binary, not text; none of its columns \(text\)"),
        ({"text": pa.array([], pa.string())}, ".* the file is empty"),
        ({"text": pa.array([b"\xff"]).view(pa.string())}, ": cannot be read as Parquet .*utf-8"),
    ],
)
def test_a_column_without_text_is_named(tmp_path, columns, message):
    with pytest.raises(ValueError, match=f"a.parquet{message}"):
        load(write(tmp_path / "a.parquet", columns))


def test_damage_is_named_and_other_columns_are_not_read(tmp_path):
    path = write(tmp_path / "a.parquet", write_page_checksum=True, compression="none", use_dictionary=False)
    whole, group = path.read_bytes(), pq.read_metadata(path).row_group(0)
    ids, texts = (group.column(number).data_page_offset for number in range(2))
    path.write_bytes(whole[:ids] + bytes(texts - ids) + whole[texts:])
    assert bytes(content(path)) == WANT
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    zeroed = whole[:texts] + bytes(64) + whole[texts + 64 :]
    for damaged in (whole[:-100], whole.replace("ße 77".encode(), b"sse 77"), pointer, zeroed):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"a.parquet: cannot be read as Parquet .*fetch it again"):
            load(path)


def test_a_folder_from_the_hub(tmp_path):
    write(tmp_path / "data" / "train-00000-of-00002.parquet", {"text": TEXTS[:9]})
    write(tmp_path / "data" / "train-00001-of-00002.parquet", {"text": TEXTS[9:]})
    for name in ("README.md", "dataset_info.json", ".gitattributes", "LICENSE", "data/_SUCCESS"):
        (tmp_path / name).write_text('{\n  "about": "the data"\n}\n')
    assert bytes(content(tmp_path)) == bytes(content(tmp_path / "*")) == WANT
    assert load(tmp_path).description.startswith("read 2 files as Parquet (column 'text'); held out the last 25%")
    write(tmp_path / "data" / "test-00000-of-00001.parquet", {"text": ["held out"]})
    with pytest.raises(ValueError, match="a training split and data/test-00000-of-00001"):
        load(tmp_path)
    corpus = load(tmp_path, validation_path=[f"{tmp_path}/**/test-*"])
    assert (bytes(tokens_of(corpus.training)), bytes(tokens_of(corpus.validation))) == (WANT, b"held out\n\0")
    (tmp_path / "loader.py").write_text("import datasets\n")
    with pytest.raises(ValueError, match=r"holds Parquet files and .*loader.py"):
        load(tmp_path)
    assert bytes(content(f"{tmp_path}/**/train-*", tmp_path / "loader.py")) == WANT + b"import datasets\n\0"


def test_without_pyarrow_the_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="the extra 'parquet'"):
        load(path)


@pytest.mark.parametrize("rows_in_a_group", [1000, 10**6])
def test_memory_follows_neither_the_file_nor_the_row_group(tmp_path, rows_in_a_group):
    letters, peaks = np.random.default_rng(0).integers(97, 123, 2**25, np.uint8), []
    for size in (2**23, 2**25):
        column = pa.array(letters[:size].view("S1024")).cast(pa.string())
        path = write(tmp_path / f"{size}.parquet", {"text": column}, row_group_size=rows_in_a_group)
        assert os.path.getsize(path) > 0.9 * size
        before = pa.total_allocated_bytes()
        peaks.append(max(pa.total_allocated_bytes() - before for _ in parquet_texts(path, data_settings(path))))
    assert 0 < peaks[1] < 1.2 * peaks[0] and peaks[1] < 2**23
