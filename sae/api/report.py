"""The `report` entry point."""

import os
from collections.abc import Sequence
from pathlib import Path

from sae.analysis.example_index import DEFAULT_MAX_ROWS
from sae.config.fields import StrPath
from sae.dashboards.diagnostics import check_quality
from sae.dashboards.health_verdict import describe_checks
from sae.dashboards.html_page import REPORT_FILENAME, check_report_path, has_latent_browser
from sae.dashboards.html_report import COMPARISON_FILENAME, write_run_report
from sae.data.eval_split import DEFAULT_EVAL_ROWS
from sae.data.origin_check import check_data_origin
from sae.data.readers import Data, open_dataset
from sae.errors import UserError
from sae.evaluation.metrics import evaluate_dataset
from sae.formats.loader import load_single_sae
from sae.runs.run_directory import RunDirectory
from sae.runs.run_report import write_comparison_report, write_set_report
from sae.runs.run_summary import MISSING_DATA_REMEDY, describe_run, find_runs, open_run_data
from sae.utils.command_context import command_context
from sae.utils.console import ConsoleOutput
from sae.utils.json_io import JsonDict


@command_context("lower --rows")
def report(
    runs: StrPath | Sequence[StrPath],
    *,
    out: StrPath | None = None,
    data: Data | None = None,
    rows: int | None = None,
    allow_mismatch: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> Path:
    """Write the HTML report of one run, or a comparison of several, and return its path.

    Args:
        runs: One or more directories of runs, sweeps or sets. With `data`, it may also be any SAE that `load` accepts.
        out: The file to write. Only an earlier report is overwritten.
        data: The activations to collect examples from. Default: the run's training data.
        rows: The maximum number of rows to read for examples. 0 omits the examples of a run.
        allow_mismatch: Accept a cache of another model or site than the SAE was trained on.
        device: The torch device that runs the SAE.
        quiet: Whether to hide progress output.
    """
    run_names = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not run_names:
        raise UserError("runs is empty.", "Pass at least one run directory.")
    if rows is not None and rows < 0:
        raise UserError(f"--rows is {rows}.", "Pass a row count of at least 0.")
    directories = [RunDirectory(Path(name).expanduser()) for name in run_names]
    console = ConsoleOutput(quiet)

    if len(directories) == 1 and data is not None and not directories[0].list_runs():
        path = Path(out or REPORT_FILENAME).expanduser()
        check_report_path(path)
        _report_sae(run_names[0], path, data, int(rows or DEFAULT_MAX_ROWS), allow_mismatch, device, console)
    else:
        run_directories = list(dict.fromkeys(run for directory in directories for run in find_runs(directory)))
        default_path = directories[0].report_path if len(directories) == 1 else Path(COMPARISON_FILENAME)
        path = Path(out).expanduser() if out else default_path
        check_report_path(path)
        if len(directories) == 1 and directories[0].is_set:
            if data is not None or rows is not None:
                raise UserError(
                    "The report of a set has no examples, but each member's report does.",
                    f"Omit --data and --rows, or pass one member, such as {run_directories[0].path}.",
                )
            write_set_report(directories[0], path)
        elif len(run_directories) == 1:
            _report_run(run_directories[0], path, data, rows, allow_mismatch, device, console)
        elif data is None and rows is None:
            write_comparison_report(run_directories, path)
        else:
            raise UserError("A comparison of several runs has no examples.", "Omit --data and --rows, or pass one run.")
    console.info(f"Wrote {path}.")
    return path


def _report_run(
    directory: RunDirectory,
    path: Path,
    data: Data | None,
    rows: int | None,
    allow_mismatch: bool,
    device: str | None,
    console: ConsoleOutput,
) -> None:
    """Write the report of a finished or unfinished run."""
    model = load_single_sae(directory.path, device) if directory.sae_path.exists() else None
    include_examples = rows != 0
    dataset = open_run_data(directory, data) if model is not None and include_examples else None
    if include_examples and not dataset and has_latent_browser(path):
        raise UserError(f"{path} has examples that cannot be regenerated from the run directory.", MISSING_DATA_REMEDY)
    if model is not None and dataset is not None:
        check_data_origin(model.origin_record, dataset.origin_record, dataset.name, allow_mismatch)
    max_rows = int(rows or DEFAULT_MAX_ROWS)
    description = describe_run(directory)
    write_run_report(description, path, model, dataset, max_rows=max_rows, console=console, allow_model_loading=True)


def _report_sae(
    sae_path: StrPath,
    path: Path,
    data: Data,
    max_rows: int,
    allow_mismatch: bool,
    device: str | None,
    console: ConsoleOutput,
) -> None:
    """Evaluate an SAE that has no run directory, such as another framework's, and write its report."""
    model = load_single_sae(sae_path, device)
    dataset = open_dataset(data)
    check_data_origin(model.origin_record, dataset.origin_record, dataset.name, allow_mismatch)
    config = {"arch": model.name, "latents": model.latents // model.layer_count}
    description: JsonDict = {
        "name": Path(sae_path).name,
        "summary": f"{model.latents:,} {model.name} latents.",
        "config": config,
        "history": [],
        "metrics": {},
    }
    # Examples need only inputs, but evaluating a transcoder also needs targets.
    if dataset.layout.is_transcoder or not model.layout.is_transcoder:
        metrics = evaluate_dataset(model, dataset, None, min(max_rows, DEFAULT_EVAL_ROWS), details=True)
        description["shrinkage"] = metrics.pop("latents")["shrinkage"]
        description["features"] = metrics.pop("features", None)
        description["metrics"] = metrics
        description |= describe_checks(list(check_quality(config, metrics, train_record={})))
    write_run_report(description, path, model, dataset, max_rows=max_rows, console=console, allow_model_loading=True)
