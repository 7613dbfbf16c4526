"""Reading a run directory back: its settings, log, metrics and data, for the HTML report."""

from pathlib import Path
from typing import Any

from sae.config.user_settings import load_user_settings
from sae.dashboards.diagnostics import check_run, get_last_record
from sae.dashboards.health_verdict import describe_checks
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.data.dataset import Activations
from sae.data.readers import Data, open_dataset, select_column
from sae.errors import UserError, check_format_version, summarize_error, translate_read_errors
from sae.runs.results import DETAILS_FORMAT_VERSION
from sae.runs.run_directory import RunDirectory
from sae.utils.json_io import JsonDict, read_json, strip_absolute_paths

MISSING_DATA_REMEDY = "Pass --data, or --rows 0 for a report without examples."
REQUIRED_SETTINGS = ("arch", "latents", "samples")
PLOTTED_EVENTS = ("train", "validation", "resample", "snapshot")
MAX_RECORDS_PER_EVENT = 600
"""A report holds at most this many log records of each event type."""


def find_runs(directory: RunDirectory) -> list[RunDirectory]:
    """Return `directory` if it is a run, and otherwise the runs in it. Raises `UserError` if there are none."""
    runs = directory.list_runs()
    if not runs:
        raise UserError(
            f"{directory.path} holds no run.",
            "Pass a directory written by `sae train` or `sae sweep`, or an SAE with --data.",
        )
    return runs


def describe_run(directory: RunDirectory) -> dict[str, Any]:
    """Return `summarize_run` with the per-latent and per-feature metrics that the report of one run shows."""
    summary = summarize_run(directory, directory.path.resolve().name)
    return summary | _read_details(directory.details_path)


def summarize_run(directory: RunDirectory, name: str) -> dict[str, Any]:
    """Return a run's settings, checks, final metrics and subsampled log, under the keys that the page reads."""
    settings = load_user_settings(directory.config_path)
    # A report may be shared, so it must not reveal local paths.
    config = strip_absolute_paths(settings.to_dict())
    history = read_metrics_log(directory.path)
    for key in REQUIRED_SETTINGS:
        if key not in config:
            raise UserError(f"{directory.config_path} lacks {key}.", "Pass a directory written by `sae train`.")
    return {
        "name": name,
        "summary": _format_headline(config),
        "config": config,
        "methods": get_last_record(history, "methods").get("methods"),
        **describe_checks(list(check_run(config, history))),
        "metrics": get_last_record(history, "eval"),
        "history": _subsample_history(history),
    }


def open_run_data(directory: RunDirectory, data: Data | None) -> Activations | None:
    """Open `data`, or by default the run's training data. Returns None if that was streamed or in memory."""
    if data is not None:
        return open_dataset(data)

    settings = load_user_settings(directory.config_path)
    if "model" in settings.capture and not settings.training.get("stream"):
        data = _find_cache(directory)
    else:
        data = settings.data
    if data is None:
        return None

    try:
        return open_dataset(select_column(data, settings.data_column))
    except UserError as error:
        raise UserError(f"The run's data cannot be read: {summarize_error(error)}.", MISSING_DATA_REMEDY) from error


def _find_cache(directory: RunDirectory) -> Path:
    """Return the cache that a run captured. The runs of a sweep or a set share the one in their parent directory."""
    resolved_path = directory.path.resolve()
    parent = RunDirectory(resolved_path.parent)
    if not (parent.is_set or parent.sweep_table_path.exists()):
        return directory.cache_path
    # A multi-site cache has a subdirectory for each site, and examples need only the input site.
    site_cache_path = parent.cache_path / resolved_path.name
    return site_cache_path if site_cache_path.exists() else parent.cache_path


def _format_headline(config: JsonDict) -> str:
    headline = f"{config['latents']:,} {config['arch']} latents, trained on {config['samples']:,} samples"
    source = config.get("model") or config.get("data")
    if not source:
        return f"{headline}."
    source_text = source if isinstance(source, str) else ", ".join(source)
    return f"{headline} of {source_text}."


def _subsample_history(history: list[JsonDict]) -> list[JsonDict]:
    subsampled_history: list[JsonDict] = []
    for event in PLOTTED_EVENTS:
        records = [record for record in history if record["event"] == event]
        stride = len(records) // MAX_RECORDS_PER_EVENT + 1
        subsampled_history.extend(map(_rename_legacy_shrinkage, records[::stride]))
    return subsampled_history


def _rename_legacy_shrinkage(record: JsonDict) -> JsonDict:
    """Before release 0.6, a `train` record had the centred ratio under the name `shrinkage`."""
    if "shrinkage_centred" in record:
        return record
    return {"shrinkage_centred" if name == "shrinkage" else name: value for name, value in record.items()}


def _read_details(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with translate_read_errors(f"Cannot read {path}", "Remove the file to write the report without it."):
        details = read_json(path)
        check_format_version(path, details["format"], DETAILS_FORMAT_VERSION)
        return {"shrinkage": details["latents"]["shrinkage"], "features": details.get("features")}
