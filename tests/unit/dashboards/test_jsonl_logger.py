import pytest

from sae import UserError
from sae.dashboards.jsonl_logger import METRICS_FILENAME, JsonlLogger, read_metrics_log

RECORDS = [{"event": "train", "step": step, "samples": 256 * step} for step in (1, 2)]


def append_text(run_directory, text):
    with (run_directory / METRICS_FILENAME).open("a") as file:
        file.write(text)


def test_jsonl_logger_replaces_existing_log_with_history(tmp_path):
    JsonlLogger(tmp_path, RECORDS)
    JsonlLogger(tmp_path, RECORDS[:1]).log(RECORDS[1])
    assert read_metrics_log(tmp_path) == RECORDS


def test_read_metrics_log_ignores_truncated_last_line(tmp_path):
    JsonlLogger(tmp_path, RECORDS)
    append_text(tmp_path, '{"format": 1, "eve')
    assert read_metrics_log(tmp_path) == RECORDS


@pytest.mark.parametrize("line", ["not JSON", "[1]", '{"format": 1}'])
def test_read_metrics_log_rejects_invalid_complete_line(tmp_path, line):
    JsonlLogger(tmp_path, RECORDS)
    append_text(tmp_path, line + "\n")
    with pytest.raises(UserError, match="Line 3 of"):
        read_metrics_log(tmp_path)
