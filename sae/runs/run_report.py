"""The HTML reports that a run, a sweep and a set write when they finish."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from sae.dashboards.html_page import write_page
from sae.dashboards.html_report import write_run_report
from sae.lm.hook_points import split_block_site
from sae.runs.run_comparison import describe_differences
from sae.runs.run_directory import RunDirectory
from sae.runs.run_language_model import RunLanguageModel
from sae.runs.run_summary import describe_run, summarize_run
from sae.runs.set_results import read_set_metrics
from sae.runs.training_job import TrainingJob
from sae.utils.console import ConsoleOutput
from sae.utils.json_io import JsonDict

# The report searches a fraction of the trained samples for examples, so that it adds little to the run's time.
TRAINED_SAMPLES_PER_REPORT_ROW = 32
MIN_REPORT_ROWS = 2**15
MAX_REPORT_ROWS = 2**20


def write_final_report(
    job: TrainingJob,
    directory: RunDirectory,
    language_model: RunLanguageModel,
    console: ConsoleOutput,
    *,
    allow_model_loading: bool,
) -> None:
    """Write the report of a job that has ended. That of a job that diverged has no examples.

    Args:
        allow_model_loading: Whether the language model may be loaded, to find the tokens that latents promote.
    """
    max_rows = job.trainer.sample_count // TRAINED_SAMPLES_PER_REPORT_ROW
    max_rows = min(max(max_rows, MIN_REPORT_ROWS), MAX_REPORT_ROWS)
    write_run_report(
        describe_run(directory),
        directory.report_path,
        None if job.result is None else job.result.sae,
        job.trainer.buffer.get_report_dataset(),
        max_rows=max_rows,
        console=console,
        allow_model_loading=allow_model_loading,
        attach=language_model.attach,
    )


def write_comparison_report(directories: Sequence[RunDirectory], path: Path) -> None:
    """Write to `path` a report that compares the runs in `directories` and links to their own reports."""
    summaries = _summarize_runs(directories, path)
    differences = describe_differences(directories, [summary["config"] for summary in summaries])
    write_page(path, {"runs": summaries, "differences": differences})


def write_set_report(directory: RunDirectory, path: Path) -> None:
    """Write to `path` a report that plots the metrics of a set against its sites, and links to each member's report."""
    summaries = _summarize_runs(directory.list_runs(), path)
    for summary in summaries:
        block_site = split_block_site(summary["name"])
        summary["block"] = None if block_site is None else block_site[0]
    set_summary = {"name": directory.path.resolve().name, "metrics": read_set_metrics(directory)}
    write_page(path, {"runs": summaries, "set": set_summary})


def _summarize_runs(directories: Sequence[RunDirectory], page_path: Path) -> list[JsonDict]:
    run_directories = [RunDirectory(directory.path.resolve()) for directory in directories]
    # Runs are named by their path below the common parent, as their directory names alone may be equal.
    common_parent = os.path.commonpath([directory.path.parent for directory in run_directories])

    summaries = []
    for directory in run_directories:
        name = directory.path.relative_to(common_parent).as_posix()
        summary = summarize_run(directory, name)
        summary["link"] = _get_relative_link(directory.report_path, page_path)
        summaries.append(summary)
    return summaries


def _get_relative_link(target_path: Path, page_path: Path) -> str | None:
    """Return the URL of `target_path` relative to the page, or None if there is no such file."""
    if not target_path.exists():
        return None
    relative_path = Path(os.path.relpath(target_path, page_path.resolve().parent))
    return "./" + quote(relative_path.as_posix(), errors="replace")
