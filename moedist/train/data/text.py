"""The documents of a text or JSON Lines file, read a piece at a time. Errors name the file and the line."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from moedist.train.settings import DataSettings

PIECE = 2**16  # characters, so that a file without line ends is not held whole
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Bytes that cannot be decoded become a surrogate, because an exception would come a whole buffer before their line.
codecs.register_error("moedist.mark", lambda error: ("\udfff", getattr(error, "end", 0)))
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def pieces(path: Path, encoding: str | None = None, limit: int = PIECE) -> Iterator[str]:
    """Yield lines, cut every `limit` characters, with LF ends and no BOM. By default it detects UTF-8, -16 or -32."""
    line = 1
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            encoding = encoding or json.detect_encoding(file.read(4))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, "moedist.mark")
            while piece := text.readline(limit):
                if NOT_TEXT.search(piece):
                    advice = "save it as UTF-8 text or JSON Lines, plain or gzipped; set data.encoding; or leave it out"
                    raise ValueError(f"{path}, line {line}: this is not {encoding} text; {advice}")
                yield piece.removeprefix("\ufeff")  # files that were joined have a BOM at each seam
                line += piece.endswith("\n")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise ValueError(f"{path}, line {line}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _trimmed(lines: Iterable[str]) -> Iterator[str]:
    """Yield a document without blank lines before and after it, ending in one line end. Blank lines inside stay."""
    held, last = io.StringIO(), None
    for line in lines:
        whole = line.endswith("\n") or len(line) < PIECE
        if whole and not line.strip() and (last is None or last.endswith("\n")):
            held.write("" if last is None else line)
            continue
        yield held.getvalue() + line
        held, last = io.StringIO(), line
    if last is not None and not last.endswith("\n"):
        yield "\n"


def _record(path: Path, number: int, line: str, key: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"not JSON ({error.msg}, column {error.colno}); JSON Lines has one whole object on each line"
    else:
        if not isinstance(record, dict):
            problem = f'not an object; each line must be like {{"{key}": "…"}}'
        elif key not in record:
            problem = f"no key {key!r}; set data.text_key to one of {', '.join(record)}"
        elif not isinstance(record[key], str):
            problem = f"{key!r} is {json.dumps(record[key])[:40]}; it must be a string"
        elif re.search("[\ud800-\udfff]", record[key]):
            problem = f"{key!r} holds half a surrogate pair, which is not text"
        else:
            return record[key]
    raise ValueError(f"{path}, line {number}: {problem}")


def documents(path: Path, settings: DataSettings) -> Iterator[Iterator[str]]:
    """Yield each document's lines, none for a blank one. A text file is one document, and so is each JSON line."""
    if not path.name.lower().removesuffix(".gz").endswith(JSON_SUFFIXES):
        yield _trimmed(pieces(path, settings.encoding))
        return
    for number, line in enumerate(pieces(path, settings.encoding, -1), 1):
        if line.strip():
            text = io.StringIO(_record(path, number, line, settings.text_key), newline=None)
            yield _trimmed(iter(lambda text=text: text.readline(PIECE), ""))  # type: ignore[misc]
