"""The documents of a file, read a piece at a time. Errors name the file and the line."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from moedist.train.data.parquet import parquet_texts
from moedist.train.data.sources import format_of
from moedist.train.settings import DataSettings

PIECE = 2**16  # characters, so that a file without line ends is not held whole
LONGEST_JSON_LINE = 100_000_000  # characters. A long novel has 3 million
# Bytes that cannot be decoded become a surrogate, because an exception would come a whole buffer before their line.
codecs.register_error("moedist.mark", lambda error: ("\udfff", getattr(error, "end", 0)))
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
NOT_TEXT_ADVICE = (
    "save it as UTF-8, or leave it out. If it is no text, set data.format. "
    "data.encoding applies to every file, so set it only if all have the same encoding"
)


def pieces(path: Path, encoding: str | None = None, advice: str = NOT_TEXT_ADVICE) -> Iterator[str]:
    """Yield lines, cut every PIECE characters, with LF ends and no BOM. By default it detects UTF-8, -16 or -32."""
    line, starts_line = 1, True
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            encoding = encoding or json.detect_encoding(file.read(4))
            file.seek(0)
            text = io.TextIOWrapper(file, encoding, "moedist.mark")
            while piece := text.readline(PIECE):
                if NOT_TEXT.search(piece):
                    raise ValueError(f"{path}, line {line}: this is not {encoding} text; {advice}")
                yield piece.removeprefix("\ufeff") if starts_line else piece  # joined files have a BOM at each seam
                starts_line = piece.endswith("\n")
                line += starts_line
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        where = path if getattr(error, "filename", None) else f"{path}, line {line}:"
        raise ValueError(f"{where} cannot be read: {getattr(error, 'strerror', None) or error}") from None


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


def _json_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. One that cannot be a document is refused before the rest of it is read."""
    number, size, parts = 1, 0, []
    for piece in pieces(path, encoding):
        parts.append(piece)
        size += len(piece)
        if len(parts) == 1 and piece.lstrip().startswith("["):
            raise ValueError(
                f"{path}, line {number}: not an object, but an array or the start of one; JSON Lines has one whole "
                "object on each line, which `jq -c '.[]'` makes of an array"
            )
        if size - piece.endswith("\n") > LONGEST_JSON_LINE:
            raise ValueError(
                f"{path}, line {number}: the line has over {LONGEST_JSON_LINE:,} characters; JSON Lines has one "
                "document on each line, so split it, or save so long a document as plain text"
            )
        if piece.endswith("\n"):
            yield number, "".join(parts)
            number, size, parts = number + 1, 0, []
    yield number, "".join(parts)


def _record(path: Path, number: int, line: str, settings: DataSettings) -> str:
    key = settings.text_key
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"not JSON ({error.msg}, column {error.colno}); JSON Lines has one whole object on each line"
    except (ValueError, RecursionError) as error:  # Python's limits on the digits of a number, and on nesting
        problem = f"cannot be read: {error}"
    else:
        if not isinstance(record, dict):
            problem = f'not an object; each line must be like {{"{key}": "…"}}'
        elif key not in record:
            problem = f"no key {key!r}" + f"; set data.text_key to one of {', '.join(record)}" * bool(record)
        elif record[key] is None:
            if settings.skip_empty:
                return ""
            problem = f"{key!r} is null; data.skip_empty=true skips such lines"
        elif not isinstance(record[key], str):
            problem = f"{key!r} is {json.dumps(record[key])[:40]}; it must be a string"
        elif re.search("[\ud800-\udfff]", record[key]):
            problem = f"{key!r} holds half a surrogate pair, which is not text"
        else:
            return record[key]
    raise ValueError(f"{path}, line {number}: {problem}")


def _lines_of(text: str) -> Iterator[str]:
    stream = io.StringIO(text, newline=None)
    return _trimmed(iter(lambda: stream.readline(PIECE), ""))


def documents(path: Path, settings: DataSettings) -> Iterator[Iterator[str]]:
    """Yield each document's lines, none for a blank one. A text file is one document, as is a JSON line or a row."""
    match format_of(path, settings):
        case "parquet":
            yield from map(_lines_of, parquet_texts(path, settings))
        case "jsonl":
            for number, line in _json_lines(path, settings.encoding):
                if line.strip():
                    yield _lines_of(_record(path, number, line, settings))
        case _:
            yield _trimmed(pieces(path, settings.encoding))
