"""The `metrics.jsonl` log: one JSON record per line, readable during training."""

import json
from collections.abc import Sequence
from pathlib import Path

from sae.errors import UserError, check_format_version
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import JsonDict

METRICS_FILENAME = "metrics.jsonl"
METRICS_FORMAT_VERSION = 1
REQUIRED_KEYS = frozenset({"format", "event", "samples"})


class JsonlLogger:
    """Appends records to the log, which is first reset to `history` so that a resumed run repeats no record."""

    def __init__(self, run_directory: Path, history: Sequence[JsonDict] = ()) -> None:
        self.path = run_directory / METRICS_FILENAME
        write_metrics_log(run_directory, history)

    def log(self, record: JsonDict) -> None:
        with self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(_format_line(record))

    def finish(self, sae_path: Path | None) -> None:
        """Do nothing: the file is closed after every record."""


def write_metrics_log(run_directory: Path, history: Sequence[JsonDict]) -> None:
    """Atomically replace the log in `run_directory` with the records of `history`."""
    content = "".join(_format_line(record) for record in history)
    write_bytes_atomic(run_directory / METRICS_FILENAME, content.encode())


def read_metrics_log(run_directory: Path) -> list[JsonDict]:
    """Return the records of the log in `run_directory`, without their `format` key.

    A killed run may leave no log or a truncated last line. Neither is an error.
    """
    path = run_directory / METRICS_FILENAME
    if not path.exists():
        return []
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True)
    records = []
    for line_number, line in enumerate(lines, start=1):
        record = _parse_line(line)
        if record is not None:
            version = record.pop("format")
            check_format_version(path, version, METRICS_FORMAT_VERSION)
            records.append(record)
        elif line.strip() and line.endswith("\n"):
            raise UserError(f"Line {line_number} of {path} is not a valid log record.", "Repair or remove the line.")
    return records


def _format_line(record: JsonDict) -> str:
    return json.dumps({"format": METRICS_FORMAT_VERSION, **record}) + "\n"


def _parse_line(line: str) -> JsonDict | None:
    """Return the record on `line`, or None if it is not a JSON object with the required keys."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and record.keys() >= REQUIRED_KEYS else None
