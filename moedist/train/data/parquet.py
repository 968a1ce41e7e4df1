"""The texts in one column of a Parquet file, read a row group at a time. Errors name the file and the row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moedist.train.settings import DataSettings

ROWS_AT_ONCE = 64
BUFFER = 2**20  # bytes. Without a buffer, pyarrow reads a row group's whole column at once


def _holds_text(kind: Any) -> bool:
    from pyarrow import types

    kind = kind.value_type if types.is_dictionary(kind) else kind
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def _column_problem(schema: Any, key: str) -> str | None:
    found = [field for field in schema if field.name == key]
    if len(found) > 1:
        return f"{len(found)} columns are named {key!r}; give each its own name"
    if found and _holds_text(found[0].type):
        return None
    problem = f"the column {key!r} holds {found[0].type}, not text" if found else f"there is no column {key!r}"
    if texts := [field.name for field in schema if _holds_text(field.type)]:
        return f"{problem}; set data.text_key to one of {', '.join(texts)}"
    return f"{problem}; none of its columns ({', '.join(schema.names)}) holds text, so add one of strings"


def _values(path: Path, key: str) -> Iterator[str | None]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"{path} is Parquet, which needs pyarrow; install moedist with the extra 'parquet'") from None
    row, options = 0, {"buffer_size": BUFFER, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with pyarrow.OSFile(str(path)) as source, pyarrow.parquet.ParquetFile(source, **options) as file:
            if problem := _column_problem(file.schema_arrow, key):
                raise ValueError(f"{path}: {problem}")
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(ROWS_AT_ONCE, [group], [key], use_threads=False):
                    yield from batch.column(key).to_pylist()
                    row += len(batch)
            if row != file.metadata.num_rows:
                raise OSError(f"it should have {file.metadata.num_rows} rows")
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        where, cause = f"{path}, after row {row}" if row else path, " ".join(str(error).split())
        advice = "if it is damaged or its download did not finish, fetch it again; otherwise check data.format"
        raise ValueError(f"{where}: cannot be read as Parquet ({cause}); {advice}") from None


def parquet_texts(path: Path, settings: DataSettings) -> Iterator[str]:
    """Yield each row's text. Rows count from 1, as lines do."""
    for row, text in enumerate(_values(path, settings.text_key) if path.stat().st_size else (), 1):
        if text is not None:
            yield text
        elif not settings.skip_empty:
            raise ValueError(f"{path}, row {row}: {settings.text_key!r} is null; data.skip_empty=true skips such rows")
