"""Paths and file utilities for tests."""

from pathlib import Path

from sae.dashboards.jsonl_logger import read_metrics_log

REPOSITORY_ROOT = Path(__file__).parents[2]
SAMPLES_DIRECTORY = REPOSITORY_ROOT / "tests/compatibility/samples"
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"


def corrupt_byte(path, offset=-1):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def read_log_without_timings(run_directory):
    records = read_metrics_log(run_directory)
    return [{name: value for name, value in record.items() if name != "samples_per_second"} for record in records]
