"""What `train` returns for a set: one SAE per site, or one transcoder per block."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sae.config.schemas import TrainConfig
from sae.dashboards.diagnostics import get_last_record
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.errors import UserError
from sae.evaluation.set_metrics import MEMBERS_KEY
from sae.models import SAESet
from sae.runs.results import Run, RunOutcome, get_record_metrics
from sae.runs.run_directory import RunDirectory
from sae.runs.run_spec import RunSpec
from sae.runs.set_setup import build_set_config


@dataclass(frozen=True)
class SetRun:
    """A finished run with `per_site` or with per-layer `transcoders`."""

    sae: SAESet
    """The trained SAEs. They take raw activations."""
    config: TrainConfig
    """The settings, with every default resolved unless it differs between members."""
    runs: dict[str, Run]
    """The run of each member, by name."""
    metrics: dict[str, Any]
    """The held-out metrics of all sites together, and each member's metrics under "members"."""
    folder: Path | None
    """The run directory, or None if the run was not saved."""


def build_set_run(
    spec: RunSpec, outcomes: Mapping[str, RunOutcome], set_metrics: Mapping[str, Any], output_directory: Path | None
) -> SetRun:
    """Combine the outcomes, by member name, with the metrics of all sites. Raise UserError if a member diverged."""
    runs = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Run)}
    failed_names = [name for name in outcomes if name not in runs]
    if failed_names:
        remedy = "Lower --lr."
        if runs and output_directory is not None:
            remedy += f" The other members are saved in {output_directory}, and each can be loaded alone."
        raise UserError(f"Training diverged at these sites: {', '.join(failed_names)}.", remedy)
    return SetRun(
        sae=SAESet({name: run.sae for name, run in runs.items()}),
        config=build_set_config(spec, [run.config for run in runs.values()]),
        runs=runs,
        metrics={**set_metrics, MEMBERS_KEY: {name: run.metrics for name, run in runs.items()}},
        folder=output_directory,
    )


def read_set_metrics(directory: RunDirectory) -> dict[str, Any]:
    """Return the metrics of all sites together. They are empty if the set is unfinished or a member diverged."""
    if not directory.metrics_log_path.exists():
        return {}
    return get_record_metrics(get_last_record(read_metrics_log(directory.path), "eval"))
