"""The destinations of one run's log records: `metrics.jsonl`, TensorBoard and wandb."""

import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from sae.config.schemas import TrainConfig
from sae.dashboards.jsonl_logger import JsonlLogger, write_metrics_log
from sae.dashboards.loggers import Logger, LoggerGroup
from sae.dashboards.tensorboard_logger import TensorBoardLogger
from sae.dashboards.wandb_logger import WandbLogger
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.formats import native
from sae.models import SAE, SAESet
from sae.runs.output_options import OutputOptions
from sae.runs.run_directory import RunDirectory
from sae.utils.console import ConsoleOutput
from sae.utils.json_io import JsonDict


class RunLogger:
    """Starts the loggers of one run and forwards records to them. A logger that fails is dropped with a warning.

    Args:
        config: The settings that the dashboards show, from `build_dashboard_config`.
        completed_steps: The step at which the run resumes.
        history: The records from before the run was resumed. `metrics.jsonl` is reset to them.
        directory: The directory of this run, which in a sweep is a subdirectory of `outputs.directory`.
        sweep_run_name: The name of the run within its sweep, or None for a single run.
        sweep_group: The wandb group of the sweep's runs.
        skipped_loggers: The names of loggers not to start.
    """

    def __init__(
        self,
        config: JsonDict,
        completed_steps: int,
        history: Sequence[JsonDict],
        *,
        directory: RunDirectory | None,
        outputs: OutputOptions,
        sweep_run_name: str | None = None,
        sweep_group: str = "",
        skipped_loggers: Collection[str],
        console: ConsoleOutput,
    ) -> None:
        self._directory = directory
        self._uses_wandb = bool(outputs.wandb)
        self._skipped_loggers = frozenset(skipped_loggers)

        directory_path = None if directory is None else directory.path
        factories: dict[str, Callable[[], Logger]] = {}
        if directory is not None:
            factories[directory.metrics_log_path.name] = partial(JsonlLogger, directory.path, history)
            if outputs.tensorboard:
                factories["tensorboard"] = partial(TensorBoardLogger, directory.path, config, completed_steps)
        if outputs.wandb:
            factories["wandb"] = partial(
                WandbLogger, outputs.wandb, config, directory_path, sweep_run_name or "", sweep_group
            )
        factories = {name: factory for name, factory in factories.items() if name not in skipped_loggers}
        self._loggers = LoggerGroup(factories, console.warn_once)

    @property
    def unavailable_loggers(self) -> frozenset[str]:
        """The names of the loggers that were skipped or have failed."""
        return self._skipped_loggers | self._loggers.failed_names

    def log(self, record: JsonDict) -> None:
        self._loggers.log(record)

    def repair_metrics_log(self, history: Sequence[JsonDict]) -> None:
        """Rewrite `metrics.jsonl` from `history` if a write to it failed. A full disk may have space by now."""
        if self._directory is not None and self._directory.metrics_log_path.name in self.unavailable_loggers:
            write_metrics_log(self._directory.path, history)

    def close(self, trained_sae: SAE | SAESet | None) -> None:
        """Close the loggers and upload `trained_sae` to wandb. None marks the run as failed.

        Only the first call has an effect on the loggers.
        """
        if trained_sae is not None and self._directory is not None:
            self._loggers.finish(_get_saved_path(self._directory, trained_sae))
        elif trained_sae is not None and self._uses_wandb:
            with tempfile.TemporaryDirectory() as temporary_directory:
                sae_path = _get_saved_path(RunDirectory(Path(temporary_directory) / "run"), trained_sae)
                native.save(trained_sae, sae_path)
                self._loggers.finish(sae_path)
        else:
            self._loggers.finish(None)


def build_dashboard_config(train_config: TrainConfig, buffer: ShuffleBuffer) -> JsonDict:
    """Return the settings that are not None, with the width and the origin of the data."""
    config = {name: value for name, value in asdict(train_config).items() if value is not None}
    config["width"] = sum(buffer.layout.inputs)
    config["origin"] = buffer.origin_record.to_dict()
    return config


def _get_saved_path(directory: RunDirectory, model: SAE | SAESet) -> Path:
    return directory.path if isinstance(model, SAESet) else directory.sae_path
