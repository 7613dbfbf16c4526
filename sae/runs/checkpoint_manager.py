"""When checkpoints are saved, and how the ranks save and load one. `sae.formats.checkpoint` defines the files."""

import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from sae.data.shuffle_buffer import ShuffleBuffer
from sae.errors import UserError, summarize_error
from sae.formats import checkpoint, native
from sae.runs.run_directory import RunDirectory
from sae.runs.signal_handler import DeferredSignalHandler
from sae.runs.training_job import TrainingJob, get_active_jobs
from sae.training.trainer import DivergenceError, Trainer
from sae.utils.console import ConsoleOutput
from sae.utils.distributed import DistributedContext, RankFailureError
from sae.utils.filesystem import PARTIAL_SUFFIX, rename_durable
from sae.utils.json_io import JsonDict
from sae.utils.launcher import get_shutdown_timeout

DEFAULT_INTERVAL_SECONDS = 300
MAX_SAVE_TIME_FRACTION = 0.02
"""The default interval grows so that saving takes at most this fraction of the run's time."""

# Each rank proposes one of these or a signal number, which is positive. The maximum over the ranks applies.
_NOT_DUE = -1
_INTERVAL_ELAPSED = 0


@dataclass(frozen=True)
class ResumeState:
    """What a checkpoint holds besides the state of the trainers and the buffer. The lists follow the trainers."""

    checkpoint_directory: Path | None
    """The checkpoint that was loaded, or None if the run starts from step 0."""
    histories: list[list[JsonDict]]
    failures: list[DivergenceError | None]

    @classmethod
    def create_empty(cls, trainer_count: int) -> "ResumeState":
        """Return the state of runs that have taken no step."""
        histories: list[list[JsonDict]] = [[] for _ in range(trainer_count)]
        return cls(checkpoint_directory=None, histories=histories, failures=[None] * trainer_count)


class CheckpointManager:
    """Saves and loads the checkpoints of trainers that share one buffer. Every rank must make the same calls.

    Args:
        directory: The directory of the run or sweep.
        stored_names: For each trainer in order, its key in the checkpoint, which is also its subdirectory there.
        identity: The checksum of the resume signature, which ties a checkpoint to its settings and data.
        buffer: The shuffle buffer whose position is saved.
        interval_seconds: The time between checkpoints. None adapts it to the time that saving takes.
    """

    def __init__(
        self,
        directory: RunDirectory,
        *,
        stored_names: Sequence[str],
        identity: str | None,
        buffer: ShuffleBuffer,
        interval_seconds: float | None,
        distributed_context: DistributedContext,
        console: ConsoleOutput,
    ) -> None:
        self.directory = directory
        self.stored_names = stored_names
        self.identity = identity
        self.buffer = buffer
        self.interval_seconds = interval_seconds
        self.distributed_context = distributed_context
        self.console = console
        self.next_save_time = time.monotonic() + (interval_seconds or DEFAULT_INTERVAL_SECONDS)
        self.latest_checkpoint: Path | None = None
        self._signal_handler = DeferredSignalHandler(self._is_blocked_on_data)

    def load_latest(self, trainers: Sequence[Trainer]) -> ResumeState:
        """Load the latest checkpoint, if there is one, into `trainers` and the buffer."""
        # The main rank's listing applies, because a shared file system may show the ranks different ones.
        local_names = [path.name for path in checkpoint.list_checkpoints(self.directory.path)]
        checkpoint_names = self.distributed_context.all_gather_json(local_names)[0]
        if not checkpoint_names:
            return ResumeState.create_empty(len(trainers))
        checkpoint_directory = self.directory.checkpoints_path / checkpoint_names[-1]

        histories = []
        failures: list[DivergenceError | None] = []
        with self.distributed_context.propagate_errors(), checkpoint.translate_checkpoint_errors(checkpoint_directory):
            position = checkpoint.read_state(checkpoint_directory / checkpoint.POSITION_FILE_NAME)
            identity = position.pop("identity")
            if identity != self.identity:
                raise ValueError("it belongs to another run")
            state_checksums = position.pop("states")
            diverged_runs = position.pop("diverged")

            for name, trainer in zip(self.stored_names, trainers, strict=True):
                if name in diverged_runs:
                    history = diverged_runs[name]["history"]
                    failure = DivergenceError(diverged_runs[name]["step"])
                else:
                    history = _load_trainer(trainer, checkpoint_directory / name, state_checksums[name])
                    failure = None
                histories.append(history)
                failures.append(failure)
            self.buffer.load_state_dict(position)

        self.latest_checkpoint = checkpoint_directory
        return ResumeState(checkpoint_directory, histories, failures)

    def defer_signals(self) -> AbstractContextManager[None]:
        """Return a context in which termination signals wait for the next `save_if_due`."""
        return self._signal_handler.defer_signals()

    def save_if_due(self, jobs: Sequence[TrainingJob]) -> None:
        """Save if, on any rank, the interval has elapsed or a signal is pending. Then deliver that signal."""
        if self._signal_handler.pending_signal:
            local_trigger = self._signal_handler.pending_signal
        elif time.monotonic() >= self.next_save_time:
            local_trigger = _INTERVAL_ELAPSED
        else:
            local_trigger = _NOT_DUE
        trigger = self.distributed_context.all_reduce_max(local_trigger)
        if trigger == _NOT_DUE:
            return
        is_signal = trigger != _INTERVAL_ELAPSED

        start_time = time.monotonic()
        self.save_or_warn(jobs, is_stopping=is_signal)
        end_time = time.monotonic()
        adaptive_interval = max(DEFAULT_INTERVAL_SECONDS, (end_time - start_time) / MAX_SAVE_TIME_FRACTION)
        self.next_save_time = end_time + (self.interval_seconds or adaptive_interval)

        if is_signal:
            self._signal_handler.deliver_signal(trigger)
        else:
            self._check_shutdown_timeout(end_time - start_time)

    def save_after_error(self, jobs: Sequence[TrainingJob], error: BaseException) -> None:
        """Save after `error` was raised between two steps, for example by the data source."""
        # The other ranks have not seen the error, and would not join the collectives of a save.
        if self.distributed_context.is_distributed:
            return
        has_read_batch = bool(self.buffer.state_dict())
        # Any other KeyboardInterrupt is a second Ctrl-C, which asks to exit without saving.
        should_save = isinstance(error, Exception) or self._signal_handler.interrupted_blocking_call
        if has_read_batch and should_save:
            self.save_or_warn(jobs, is_stopping=True)

    def save_or_warn(self, jobs: Sequence[TrainingJob], *, is_stopping: bool) -> None:
        """Save a checkpoint. A write error does not stop the run, because a full disk may have space later."""
        try:
            checkpoint_directory = self.save(jobs)
        except RankFailureError:
            raise
        except (OSError, UserError) as error:
            if self.distributed_context.is_main_process:
                # Pruning also removes the partial checkpoint.
                checkpoint.prune_checkpoints(self.directory.path, checkpoint.CHECKPOINTS_TO_KEEP)
            reason = getattr(error, "strerror", None) or summarize_error(error)
            self.console.warn(f"No checkpoint was saved. {reason}.")
            return
        if is_stopping and checkpoint_directory is not None:
            self.console.warn(f"Stopped early and saved {checkpoint_directory}. Pass --resume to continue from it.")

    def save(self, jobs: Sequence[TrainingJob]) -> Path | None:
        """Save a checkpoint atomically and return its directory, or None if every job has diverged.

        A job whose state is not finite is marked as failed, so that a checkpoint never holds NaN.
        """
        for job in get_active_jobs(jobs):
            try:
                job.flush_pending_steps()
                job.trainer.check_finite()
            except DivergenceError as error:
                job.mark_failed(error)

        jobs_by_name = dict(zip(self.stored_names, jobs, strict=True))
        trainers = {name: job.trainer for name, job in jobs_by_name.items() if job.failure is None}
        if not trainers:
            return None
        step = max(trainer.step_count for trainer in trainers.values())
        checkpoint_directory = checkpoint.get_checkpoint_directory(self.directory.path, step)
        if checkpoint_directory == self.latest_checkpoint:
            return checkpoint_directory

        partial_directory = checkpoint_directory.with_name(checkpoint_directory.name + PARTIAL_SUFFIX)
        row_files = self._write_sharded_state(partial_directory, trainers)
        with self.distributed_context.propagate_errors():
            if self.distributed_context.is_main_process:
                self._write_replicated_state(partial_directory, jobs_by_name, row_files)
                rename_durable(partial_directory, checkpoint_directory)
                checkpoint.prune_checkpoints(self.directory.path, checkpoint.CHECKPOINTS_TO_KEEP)
        self.latest_checkpoint = checkpoint_directory
        return checkpoint_directory

    def find_last_good_checkpoint(self, stored_name: str) -> Path | None:
        """Return the directory with the last finite state of the run `stored_name`, if any was saved."""
        if self.latest_checkpoint is None:
            return None
        state_directory = self.latest_checkpoint / stored_name
        if not (state_directory / checkpoint.STATE_FILE_NAME).exists():
            return None
        return state_directory

    def _is_blocked_on_data(self) -> bool:
        return not self.distributed_context.is_distributed and self.buffer.is_waiting_for_data

    def _check_shutdown_timeout(self, save_seconds: float) -> None:
        """Warn if torchrun would kill the process during a save that takes `save_seconds`."""
        timeout_seconds = get_shutdown_timeout()
        if timeout_seconds is not None and save_seconds > timeout_seconds:
            self.console.warn_once(
                f"Saving a checkpoint takes over {timeout_seconds} s, which is how long torchrun waits after SIGTERM. "
                "Set TORCH_ELASTIC_SHUTDOWN_TIMEOUT to more seconds, or send SIGUSR1 to the workers to stop them."
            )

    def _write_sharded_state(
        self, partial_directory: Path, trainers: dict[str, Trainer]
    ) -> dict[str, list[checkpoint.RowFile]]:
        """Write the rows of this rank's latents, and return the row files of all ranks by run name."""
        local_row_files = {}
        with self.distributed_context.propagate_errors():
            for name, trainer in trainers.items():
                state_directory = partial_directory / name
                state_directory.mkdir(parents=True, exist_ok=True)
                local_row_files[name] = [
                    row_file
                    for first_row, tensors in _group_sharded_state(trainer)
                    for row_file in checkpoint.write_latent_rows(state_directory, tensors, first_row)
                ]

        row_files: dict[str, list[checkpoint.RowFile]] = {name: [] for name in trainers}
        for rank_row_files in self.distributed_context.all_gather_json(local_row_files):
            for name in trainers:
                row_files[name].extend(rank_row_files[name])
        return row_files

    def _write_replicated_state(
        self,
        partial_directory: Path,
        jobs_by_name: dict[str, TrainingJob],
        row_files: dict[str, list[checkpoint.RowFile]],
    ) -> None:
        """Write each job's state file, then the position file, which holds their checksums and the buffer's state."""
        state_checksums = {}
        diverged_runs = {}
        for name, job in jobs_by_name.items():
            if job.failure is None:
                state_checksums[name] = _write_job_state(job, partial_directory / name, row_files[name])
                continue
            diverged_runs[name] = {"step": job.failure.step, "history": job.history}
            # Copy the last finite state forward, or it would be pruned with the older checkpoints.
            last_good_checkpoint = self.find_last_good_checkpoint(name)
            if last_good_checkpoint is not None:
                shutil.copytree(last_good_checkpoint, partial_directory / name)

        position = {
            "identity": self.identity,
            "states": state_checksums,
            "diverged": diverged_runs,
            **self.buffer.state_dict(),
        }
        checkpoint.write_state(partial_directory / checkpoint.POSITION_FILE_NAME, position)


def _write_job_state(job: TrainingJob, state_directory: Path, row_files: list[checkpoint.RowFile]) -> str:
    """Write the state that all ranks share, and return the file's checksum."""
    trainer = job.trainer
    state = {
        # The header and the tensor names let `sae.load` read a checkpoint as an SAE.
        "sae": native.build_header(trainer.model) | trainer.get_sae_metadata(),
        "sae_tensors": list(trainer.model.state_dict()),
        "rows": row_files,
        "history": job.history,
        **trainer.get_replicated_state(),
    }
    return checkpoint.write_state(state_directory / checkpoint.STATE_FILE_NAME, state)


def _load_trainer(trainer: Trainer, state_directory: Path, expected_checksum: str) -> list[JsonDict]:
    """Load one trainer's state, and return the log records that were saved with it."""
    state = checkpoint.read_state(state_directory / checkpoint.STATE_FILE_NAME, expected_checksum)
    # Reading into the trainer's live tensors avoids a second copy of the weights and the optimizer state.
    for first_row, tensors in _group_sharded_state(trainer):
        checkpoint.read_latent_rows(state_directory, state["rows"], tensors, first_row)
        state |= tensors
    trainer.load_state_dict(state)
    return state["history"]


def _group_sharded_state(trainer: Trainer) -> list[tuple[int, dict[str, Tensor]]]:
    """Return the groups of sharded tensors that share row files, each with the file index of this rank's first row."""
    model = trainer.model
    state = trainer.get_sharded_state()
    first_latent = model.shard.local_slice.start or 0
    if model.layer_count == 1:
        return [(first_latent, state)]
    decoder_state = {key: state.pop(key) for key in list(state) if key.endswith(".w_dec")}
    first_decoder_row = model.get_weight_shard("w_dec").local_slice.start or 0
    return [(first_latent, state), (model.latents + first_decoder_row, decoder_state)]
