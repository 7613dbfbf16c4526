"""The bookkeeping of one SAE in the training loop: its log and how its training ended."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sae.models import SAESet
from sae.runs.output_options import Callback
from sae.runs.run_directory import RunDirectory
from sae.runs.run_logger import RunLogger
from sae.runs.set_dashboard import SetDashboard
from sae.training.trainer import DivergenceError, FinalizedSAE, Trainer
from sae.utils.json_io import JsonDict


@dataclass(eq=False)
class TrainingJob:
    """A trainer with its log and its outcome. A single run has one job, and a sweep or a set has several."""

    trainer: Trainer
    name: str | None = None
    """The name of the run within its sweep or set. None for a single run."""
    directory: RunDirectory | None = None
    """Where this process writes the run's files. None without `out`, and on every rank but the main one."""
    logger: RunLogger | None = None
    """Forwards records to `metrics.jsonl`, TensorBoard and wandb."""
    history: list[JsonDict] = field(default_factory=list)
    """Every log record so far, including those from before the run was resumed."""
    failure: DivergenceError | None = None
    """Set if training diverged. The job then takes no more steps."""
    result: FinalizedSAE | None = None
    """Set when training has ended without diverging."""
    before_kl_metrics: JsonDict | None = None
    """Set when KL fine-tuning has replaced `result`: the main metrics of the former result."""
    set_dashboard: SetDashboard | None = None
    """For a member of a set, forwards records to TensorBoard and wandb instead of `logger`."""
    status_text: str = ""
    """The latest L0 and explained variance, for the progress bar."""
    callbacks: Sequence[Callback] = ()
    """The user's functions of a log record. Empty on every rank but the main one."""
    _callback_records: list[JsonDict] = field(default_factory=list, init=False)

    def log(self, records: Iterable[JsonDict]) -> None:
        """Append `records` to the history and forward them to the logger."""
        for record in records:
            self.history.append(record)
            self._callback_records.append(record)
            if self.logger is not None:
                self.logger.log(record)
            if self.set_dashboard is not None:
                self.set_dashboard.log(str(self.name), record)
            if record["event"] == "train":
                self.status_text = f"L0 {record['l0']:.1f}  EV {record['explained_variance']:.3f}"

    def run_callbacks(self) -> None:
        """Pass a copy of each new record to the callbacks. They may raise, so call this only between steps."""
        while self._callback_records:
            record = self._callback_records.pop(0)
            if self.name is not None:
                record = record | {"run": self.name}
            for callback in self.callbacks:
                callback(copy.deepcopy(record))

    def flush_pending_steps(self) -> None:
        """Wait for the steps that are queued on the device and log their records. May raise `DivergenceError`."""
        records = self.trainer.synchronize()
        self.log(records)

    def mark_failed(self, error: DivergenceError) -> None:
        """Stop the job, and log the steps that completed before `error`."""
        self.failure = error
        records = self.trainer.pop_records()
        self.log(records)
        if self.set_dashboard is not None:
            self.set_dashboard.remove_member(str(self.name))


def get_active_jobs(jobs: Sequence[TrainingJob]) -> list[TrainingJob]:
    """Return the jobs that have not diverged."""
    return [job for job in jobs if job.failure is None]


def get_trained_sample_count(jobs: Sequence[TrainingJob]) -> int:
    """Return how many samples of the shared data the jobs have consumed. A job that diverged lags behind."""
    return max(job.trainer.sample_count for job in jobs)


def get_trained_set(jobs: Sequence[TrainingJob]) -> SAESet | None:
    """Return the SAEs of a set's finished jobs, or None if any of them diverged."""
    members = {str(job.name): job.result.sae for job in jobs if job.result is not None}
    return SAESet(members) if len(members) == len(jobs) else None
