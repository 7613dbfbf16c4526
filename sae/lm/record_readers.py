"""Readers that yield records, as dictionaries, from JSON Lines, JSON, CSV and Parquet files."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from sae.errors import UserError, summarize_error

Record = dict[str, Any]

TEXT_ENCODING = "utf-8-sig"
"""UTF-8, ignoring the byte order mark that Windows programs write."""
CODECS_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
CSV_DELIMITERS = ",;\t|"
MAX_CSV_FIELD_LENGTH = 2**30
PARQUET_BATCH_SIZE = 256
PARQUET_BUFFER_BYTES = 2**20


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in CODECS_BY_SUFFIX


def get_format_suffix(path: Path) -> str:
    """Return the suffix that indicates the format, in lower case: ".jsonl" for "a.JSONL.zst"."""
    uncompressed_path = path.with_suffix("") if is_compressed(path) else path
    return uncompressed_path.suffix.lower()


def is_record_file(path: Path) -> bool:
    """Return whether `read_file_records` supports the suffix of `path`."""
    return get_format_suffix(path) in READERS_BY_SUFFIX


def read_file_records(path: Path) -> Iterator[Record]:
    """Yield the records of a file, in the format that its suffix indicates."""
    with translate_file_errors(path):
        yield from READERS_BY_SUFFIX[get_format_suffix(path)](path)


def open_text_file(path: Path) -> TextIO:
    """Open a UTF-8 file for reading, and decompress it if its suffix names a codec."""
    if not is_compressed(path):
        return path.open(encoding=TEXT_ENCODING)

    import pyarrow

    stream = pyarrow.input_stream(path, compression=CODECS_BY_SUFFIX[path.suffix.lower()])
    return io.TextIOWrapper(stream, encoding=TEXT_ENCODING)


@contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    """Convert a failure to read, decompress, decode or parse `path` to a UserError."""
    try:
        yield
    except UserError:
        raise
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}).", "Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read {path}: {summarize_error(error)}.", "Check that the file is complete.") from error


def parse_json_lines(lines: Iterable[str], source_name: object) -> Iterator[Record]:
    """Yield the object on each non-blank line. Errors name `source_name` and the line number."""
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        record = _parse_json_object(line)
        if record is None:
            raise UserError(
                f"Line {line_number:,} of {source_name} is not a JSON object, or is nested too deeply.",
                "Write one object per line.",
            )
        yield record


def _parse_json_object(line: str) -> Record | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _read_jsonl(path: Path) -> Iterator[Record]:
    with open_text_file(path) as file:
        yield from parse_json_lines(file, path)


def _read_json(path: Path) -> Iterator[Record]:
    """Read JSON Lines, one object, or an array of objects or texts. All three are published under this suffix."""
    with open_text_file(path) as file:
        first_line = next((line for line in file if line.strip()), "")
        if not first_line:
            return
        if first_line.lstrip().startswith("{") and _parse_json_object(first_line) is not None:
            yield from _read_jsonl(path)
            return
        content = json.loads(first_line + file.read())
    for item in content if isinstance(content, list) else [content]:
        yield item if isinstance(item, dict) else {"text": item}


def _read_csv(path: Path, delimiters: str = CSV_DELIMITERS, **dialect: Any) -> Iterator[Record]:
    """Read a table whose delimiter is the one of `delimiters` that splits the header into the most fields."""
    csv.field_size_limit(MAX_CSV_FIELD_LENGTH)
    # Newline translation stays on, so that line endings within a field do not depend on the writer's system.
    with open_text_file(path) as file:
        header = file.readline()
        delimiter = max(delimiters, key=lambda candidate: len(next(csv.reader([header], delimiter=candidate))))
        reader = csv.DictReader(itertools.chain([header], file), delimiter=delimiter, strict=True, **dialect)
        for record in reader:
            if None in record:  # DictReader stores surplus fields under the key None.
                raise UserError(
                    f"Line {reader.line_num:,} of {path} has more fields than the header.",
                    f"Start the file with its header, and quote the fields that contain {delimiter!r}.",
                )
            yield record


def _read_tsv(path: Path) -> Iterator[Record]:
    return _read_csv(path, delimiters="\t", quoting=csv.QUOTE_NONE)


def _read_parquet(path: Path) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    # Without a buffer size, a whole row group is read into memory.
    with ParquetFile(path, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
        for batch in file.iter_batches(PARQUET_BATCH_SIZE):
            yield from batch.to_pylist()


READERS_BY_SUFFIX: dict[str, Callable[[Path], Iterator[Record]]] = {
    **dict.fromkeys(JSON_LINES_SUFFIXES, _read_jsonl),
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_tsv,
    ".parquet": _read_parquet,
}
