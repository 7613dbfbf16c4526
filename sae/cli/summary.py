"""The summaries that `sae train`, `sae demo` and `sae sweep` print."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sae.cli.output import format_metrics, format_value
from sae.dashboards.diagnostics import Check, check_run
from sae.dashboards.health_verdict import HEALTHY, get_verdict
from sae.runs.results import Run, Sweep
from sae.runs.run_directory import RunDirectory
from sae.runs.set_results import SetRun

SUMMARY_METRICS = (
    "explained_variance",
    "explained_variance_by_site",
    "l0",
    "dead_fraction",
    "shrinkage_centred",
    "ce_increase",
    "ce_increase_stderr",
    "mcc",
    "f1",
)
TABLE_METRICS = ("explained_variance", "l0", "dead_fraction", "shrinkage_centred", "ce_increase", "mcc", "f1")
SET_METRICS = ("explained_variance", "l0", "ce_increase")
MAX_LISTED_CHECKS = 4
"""With the metrics and the five other lines, this limits the summary to 16 lines. No run has both a loss and an MCC."""
JSON_HINT = "--json prints every metric"


def format_summary(result: Run | Sweep | SetRun) -> str:
    """Format the main metrics, the verdict and the path of the report.

    One run takes at most 16 lines. A sweep or a set takes one line per run, and 4 more.
    """
    if isinstance(result, Sweep):
        return _format_sweep_summary(result)
    return _format_set_summary(result) if isinstance(result, SetRun) else format_run_summary(result)


def format_run_summary(run: Run) -> str:
    """Format the summary of one run, which also lists the checks that did not pass."""
    metrics = _select_metrics(run.metrics, SUMMARY_METRICS)
    lines = [f"On {run.metrics['rows']:,} held-out rows ({JSON_HINT}):", format_metrics(metrics), ""]
    if "verdicts" in run.metrics:
        verdict_counts = ", ".join(f"{count:,} {verdict}" for verdict, count in run.metrics["verdicts"].items())
        lines.append(f"True features: {verdict_counts}.")
    return "\n".join([*lines, *_format_checks(_list_checks(run)), *_format_location(run.folder)])


def _format_sweep_summary(sweep: Sweep) -> str:
    # `sweep.table` also has the runs that diverged.
    runs = {row["run"]: sweep.runs.get(row["run"]) for row in sweep.table}
    run_directories = [run.folder for run in sweep.runs.values() if run.folder is not None]
    sweep_directory = run_directories[0].parent if run_directories else None
    return "\n".join(["On held-out rows:", *_format_run_table(runs, "run"), *_format_location(sweep_directory)])


def _format_set_summary(set_run: SetRun) -> str:
    metrics = _select_metrics(set_run.metrics, SET_METRICS)
    heading = f"All sites, on held-out rows ({JSON_HINT}): {format_value(metrics)}"
    return "\n".join([heading, *_format_run_table(set_run.runs, "site"), *_format_location(set_run.folder)])


def _format_run_table(runs: Mapping[str, Run | None], name_header: str) -> list[str]:
    """Return a table with the metrics and the verdict of each run, and the overall verdict. None is a diverged run."""
    diverged_checks = [Check("Training diverged", "failed", "")]
    checks_by_name = {name: diverged_checks if run is None else _list_checks(run) for name, run in runs.items()}
    metrics_by_name = {name: {} if run is None else run.metrics for name, run in runs.items()}
    columns = [column for column in TABLE_METRICS if any(column in metrics for metrics in metrics_by_name.values())]
    records = []
    for name, checks in checks_by_name.items():
        cells = {column: metrics_by_name[name].get(column, "") for column in columns}
        records.append({name_header: name, **cells, "verdict": _format_short_verdict(checks)})

    verdict = get_verdict(check for checks in checks_by_name.values() for check in checks)
    healthy_count = sum(get_verdict(checks) == HEALTHY for checks in checks_by_name.values())
    verdict_line = f"{verdict}: {healthy_count} of {len(runs)} {name_header}s passed every check."
    return [format_metrics({"runs": records}), verdict_line]


def _format_short_verdict(checks: list[Check]) -> str:
    """Return the verdict, with the names of the checks that determine it."""
    verdict = get_verdict(checks)
    if verdict == HEALTHY:
        return verdict
    names = dict.fromkeys(check.name for check in checks if get_verdict([check]) == verdict)
    return f"{verdict}: {', '.join(names)}"


def _format_checks(checks: list[Check]) -> list[str]:
    verdict = get_verdict(checks)
    if verdict == HEALTHY:
        return [f"{verdict}: all {len(checks)} checks passed."]
    status_counts = Counter(check.status for check in checks)
    counts_text = ", ".join(f"{count} {status}" for status, count in sorted(status_counts.items()))
    unpassed_checks = [check for check in checks if check.status != "passed"]
    unpassed_checks.sort(key=lambda check: check.status != "failed")
    check_lines = [f"- {check.name}: {check.status}. {check.message}" for check in unpassed_checks]
    return [f"{verdict}. Checks: {counts_text}.", *check_lines[:MAX_LISTED_CHECKS]]


def _format_location(output_directory: Path | None) -> list[str]:
    if output_directory is None:
        return []
    report_path = RunDirectory(output_directory).report_path
    return [f"Report: {report_path}" if report_path.exists() else f"Saved in {output_directory}"]


def _list_checks(run: Run) -> list[Check]:
    return list(check_run(asdict(run.config), run.history))


def _select_metrics(metrics: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: metrics[name] for name in names if name in metrics}
