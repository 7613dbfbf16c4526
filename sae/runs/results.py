"""What `train` and `sweep` return, and the files in which those results are stored."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sae.config.schemas import TrainConfig
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.errors import UserError, translate_read_errors
from sae.formats.loader import load_single_sae
from sae.models import SAE
from sae.runs.run_directory import RunDirectory
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import JsonDict, read_json

DETAILS_FORMAT_VERSION = 1
SWEEP_TABLE_FORMAT_VERSION = 1
SWEEP_TABLE_METRICS = ("explained_variance", "l0", "dead_fraction", "shrinkage", "mcc", "f1")
RECORD_HEADER_KEYS = ("event", "step", "samples")
"""The entries that every log record has besides its metrics."""


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    sae: SAE
    """The trained SAE. It takes raw activations."""
    config: TrainConfig
    """The settings, with every default resolved."""
    metrics: dict[str, Any]
    """The metrics of `sae.evaluate` on the held-out rows, and the totals of resampling."""
    history: list[JsonDict] = field(repr=False)
    """The records of `metrics.jsonl`."""
    folder: Path | None
    """The run directory, or None if the run was not saved."""
    details: dict[str, Any] = field(repr=False)
    """The metrics that `sae.evaluate` adds with `details=True`, on the held-out rows."""


RunOutcome = Run | UserError
"""A finished run, or the error with which it diverged."""


@dataclass(frozen=True)
class Sweep:
    """A finished sweep."""

    runs: dict[str, Run]
    """The runs that succeeded, by directory name."""
    table: list[dict[str, Any]]
    """One row per run, with its main metrics, or with its error if it diverged."""


class DataExhaustedError(UserError):
    """A stream ended before the requested `samples`. `run` holds the `Run`, `Sweep` or `SetRun` so far."""

    def __init__(self, problem: str, remedy: str, run: Any) -> None:
        super().__init__(problem, remedy)
        self.run = run


def build_sweep(outcomes: Mapping[str, RunOutcome]) -> Sweep:
    """Collect the outcomes of a sweep's runs, given by run name."""
    runs = {}
    table: list[dict[str, Any]] = []
    for name, outcome in outcomes.items():
        if isinstance(outcome, UserError):
            table.append({"run": name, "error": str(outcome)})
            continue
        runs[name] = outcome
        metrics = {key: outcome.metrics[key] for key in SWEEP_TABLE_METRICS if key in outcome.metrics}
        table.append({"run": name, "arch": outcome.config.arch, "latents": outcome.config.latents, **metrics})
    return Sweep(runs, table)


def write_sweep_table(directory: RunDirectory, sweep: Sweep) -> None:
    stored = {"format": SWEEP_TABLE_FORMAT_VERSION, "runs": sweep.table}
    write_bytes_atomic(directory.sweep_table_path, json.dumps(stored, indent=1).encode())


def write_details(directory: RunDirectory, details: Mapping[str, Any]) -> None:
    stored = {"format": DETAILS_FORMAT_VERSION, **details}
    write_bytes_atomic(directory.details_path, json.dumps(stored).encode())


def get_record_metrics(record: JsonDict) -> dict[str, Any]:
    """Return a log record without its header entries."""
    return {key: value for key, value in record.items() if key not in RECORD_HEADER_KEYS}


def load_finished_run(directory: RunDirectory, config: TrainConfig, device: torch.device) -> Run:
    """Read back the results of a run that has finished, with its SAE on `device`."""
    history = read_metrics_log(directory.path)
    problem = f"{directory.path} has finished, but its results cannot be read"
    with translate_read_errors(problem, "Run `sae eval` on it."):
        stored_details = read_json(directory.details_path)
        metrics = get_record_metrics(history[-1])
        details = {key: value for key, value in stored_details.items() if key != "format"}
    model = load_single_sae(directory.path, device)
    return Run(sae=model, config=config, metrics=metrics, history=history, folder=directory.path, details=details)
