"""Logging to Weights & Biases. `wandb` is imported on first use, because its import is slow."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

from sae.dashboards.loggers import Histogram, flatten_record
from sae.formats import native, set_manifest
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import JsonDict

WANDB_ID_FILENAME = "wandb-id"


class WandbLogger:
    """Logs records to a wandb run, and the final SAE as an artifact.

    Args:
        project_or_run: `"project"`, `"entity/project"`, or a run from `wandb.init` that the caller will finish.
        config: The settings to record.
        run_directory: Stores the wandb run id, so that resumed training continues the same wandb run.
        sweep_run_name: The name of this run within a sweep, or "" outside a sweep.
        sweep_group: The wandb group of the sweep's runs.
    """

    def __init__(
        self, project_or_run: Any, config: JsonDict, run_directory: Path | None, sweep_run_name: str, sweep_group: str
    ) -> None:
        import wandb

        self._wandb = wandb
        self._config = config
        self._owns_run = isinstance(project_or_run, str)
        self._first_unlogged_step = 0
        if self._owns_run:
            self._start_run(project_or_run, run_directory, sweep_run_name, sweep_group)
        else:
            self._run = project_or_run
            self._run.config.setdefaults(config)

    def log(self, record: JsonDict) -> None:
        if record["step"] < self._first_unlogged_step:
            return
        metrics = {
            name: self._wandb.Histogram(np_histogram=value) if isinstance(value, Histogram) else value
            for name, value in flatten_record(record).items()
        }
        # wandb drops records with a decreasing step, and the caller's run may already be past this one.
        self._run.log(metrics, step=record["step"] if self._owns_run else None)

    def finish(self, sae_path: Path | None) -> None:
        try:
            if sae_path:
                artifact_name = re.sub(r"[^A-Za-z0-9_.-]+", "-", f"sae-{self._run.id}")
                artifact = self._wandb.Artifact(artifact_name, type="model", metadata=self._config)
                for name, path in _list_artifact_files(sae_path).items():
                    artifact.add_file(str(path), name)
                self._run.log_artifact(artifact)
        finally:
            if self._owns_run:
                self._run.finish(exit_code=0 if sae_path else 1)

    def _start_run(self, project_path: str, run_directory: Path | None, sweep_run_name: str, sweep_group: str) -> None:
        """Create a wandb run, or resume the one whose id is stored in `run_directory`."""
        id_path = run_directory / WANDB_ID_FILENAME if run_directory else None
        stored_id = id_path.read_text().strip() if id_path and id_path.exists() else None

        identity: dict[str, Any] = {}
        if stored_id:
            identity = {"id": stored_id, "resume": "allow"}
        elif sweep_run_name:
            # Without an explicit id, all runs of the sweep would share WANDB_RUN_ID.
            identity = {"id": uuid.uuid4().hex[:12], "group": os.environ.get("WANDB_RUN_GROUP") or sweep_group}

        entity, _, project = project_path.rpartition("/")
        default_name = run_directory.resolve().name if run_directory else None
        self._run = self._wandb.init(
            entity=entity or None,
            project=project,
            name=sweep_run_name or os.environ.get("WANDB_NAME") or default_name,
            dir=os.environ.get("WANDB_DIR") or run_directory,
            config=self._config,
            reinit="create_new",
            **identity,
        )
        if stored_id:
            self._first_unlogged_step = self._run.step
        if id_path:
            write_bytes_atomic(id_path, self._run.id.encode())


def _list_artifact_files(sae_path: Path) -> dict[str, Path]:
    """Return the files that `sae.load` needs, by their names within the artifact."""
    if not sae_path.is_dir():
        return {sae_path.name: sae_path}
    names = [f"{member_name}/{native.FILE_NAME}" for member_name in set_manifest.read_member_names(sae_path)]
    return {name: sae_path / name for name in (set_manifest.FILE_NAME, *names)}
