"""The files that `sae report` writes. test_report_browser.py checks how they render."""

import json
import shutil

import pytest

import sae
from tests.helpers.factories import XSS_PAYLOAD


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def text_report_path(text_run, tmp_path_factory):
    return sae.report(text_run.folder, rows=500, out=tmp_path_factory.mktemp("report") / "page.html", quiet=True)


def read_report_data(path):
    _, _, remainder = path.read_text(encoding="utf-8").partition('id="data">')
    embedded_json, _, _ = remainder.partition("</script>")
    return json.loads(embedded_json)


def test_report_lists_no_problems_when_run_is_healthy(trained_run):
    (run,) = read_report_data(trained_run.folder / "report.html")["runs"]
    assert {check["status"] for check in run["checks"]} == {"passed"}


def test_report_includes_promoted_tokens(text_report_path):
    assert "promoted_string_ids" in read_report_data(text_report_path)["arrays"]


def test_report_omits_absolute_paths(text_report_path, text_run):
    assert str(text_run.folder.parent) not in text_report_path.read_text(encoding="utf-8")


def test_report_escapes_markup(text_report_path):
    closing_tag_prefix = "</script><img"
    assert XSS_PAYLOAD.startswith(closing_tag_prefix)
    assert closing_tag_prefix not in text_report_path.read_text(encoding="utf-8")


def test_report_command_replaces_earlier_report(text_report_path, text_run, run_cli, tmp_path):
    path = shutil.copy(text_report_path, tmp_path / "page.html")
    assert read_report_data(path)["browser"]["row_count"] == 500

    run_cli("report", text_run.folder, "--rows", 300, "--out", "page.html", "--quiet")

    assert read_report_data(path)["browser"]["row_count"] == 300


def test_report_compares_several_runs(trained_run, text_run):
    path = sae.report([trained_run.folder, text_run.folder], quiet=True)
    assert len(read_report_data(path)["runs"]) == 2


def test_report_command_does_not_overwrite_other_file(trained_run, run_cli, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("original")
    with pytest.raises(SystemExit, match="is not a report"):
        run_cli("report", trained_run.folder, "--out", path, "--quiet")
    assert path.read_text() == "original"


def test_report_command_rejects_directory_as_output(trained_run, run_cli):
    with pytest.raises(SystemExit, match="is a directory"):
        run_cli("report", trained_run.folder, "--out", ".", "--quiet")


def test_report_command_rejects_data_of_wrong_width(trained_run, text_run, run_cli):
    with pytest.raises(SystemExit, match="width 32"):
        run_cli("report", trained_run.folder, "--data", text_run.folder / "cache", "--quiet")


def test_report_command_rejects_rows_when_comparing(trained_run, text_run, run_cli):
    with pytest.raises(SystemExit, match="no examples"):
        run_cli("report", trained_run.folder, text_run.folder, "--rows", 5, "--quiet")


def test_report_command_rejects_missing_run(run_cli):
    with pytest.raises(SystemExit, match="no run"):
        run_cli("report", "missing", "--quiet")


@pytest.mark.parametrize("run_fixture", ["text_run", "trained_run"])
def test_report_keeps_existing_examples_when_data_is_missing(run_fixture, request, tmp_path):
    original_directory = request.getfixturevalue(run_fixture).folder
    run_directory = shutil.copytree(original_directory, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))

    with pytest.raises(sae.UserError, match="Pass --data, or --rows 0"):
        sae.report(run_directory)

    assert read_report_data(run_directory / "report.html")["browser"]
