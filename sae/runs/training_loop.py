"""The training loop: read a batch, step, log, resample, checkpoint."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from torch import Tensor

from sae.data.device_transfer import create_device_transfer
from sae.runs.checkpoint_manager import CheckpointManager
from sae.runs.run_evaluation import compute_snapshot_metrics
from sae.runs.training_job import TrainingJob, get_active_jobs, get_trained_sample_count
from sae.runs.validation import Validator
from sae.training.memory_estimate import estimate_free_bytes
from sae.training.seeding import spawn_generators
from sae.training.trainer import DivergenceError
from sae.utils.console import ProgressBar


def run_training_loop(
    jobs: Sequence[TrainingJob],
    *,
    checkpoint_manager: CheckpointManager | None = None,
    progress_bar: ProgressBar | None = None,
) -> None:
    """Train every job on the same batches until `samples` is reached or a stream ends.

    On return each job has either a `result` or a `failure`. A job that diverges does not stop the others.

    Args:
        jobs: One job for a single run, or one per run of a sweep or member of a set. Their trainers must have the
            same `buffer.shared_buffer`, `samples`, `batch` and seed of the data order.
        checkpoint_manager: Saves checkpoints between steps. None saves none.
        progress_bar: Advanced by the samples of each batch.
    """
    total_samples = jobs[0].trainer.config.samples
    remaining_samples = total_samples - get_trained_sample_count(jobs)
    # The runs of a sweep share one buffer, and each member of a set has its own.
    buffers = dict.fromkeys(job.trainer.buffer for job in jobs)
    validators = {buffer: Validator(buffer, total_samples) for buffer in buffers}

    with closing(_open_batches(jobs)) as batches:
        while remaining_samples > 0 and get_active_jobs(jobs):
            with _save_checkpoint_on_error(checkpoint_manager, jobs):
                batch = next(batches, None)
            if batch is None:
                break
            batch = batch[:remaining_samples]
            remaining_samples -= len(batch)

            # While a stream's activations are being captured, empty batches keep checkpoints and signals working.
            is_capturing = len(batch) == 0
            jobs_to_step = [] if is_capturing else get_active_jobs(jobs)
            for job in jobs_to_step:
                trainer = job.trainer
                try:
                    # On a GPU the step is only queued, so the records may be those of earlier steps.
                    train_records = trainer.train_step(trainer.buffer.select_columns(batch))
                    job.log(train_records)

                    if trainer.is_snapshot_due:
                        _log_snapshot(job, validators[trainer.buffer])

                    resampling_records = trainer.resample_if_due()
                    job.log(resampling_records)
                except DivergenceError as error:
                    job.mark_failed(error)

            with _save_checkpoint_on_error(checkpoint_manager, jobs):
                for job in jobs:
                    job.run_callbacks()
                if progress_bar is not None:
                    _update_progress(progress_bar, jobs, len(batch), is_capturing)

            if checkpoint_manager is not None:
                checkpoint_manager.save_if_due(jobs)

        # A run that is interrupted during KL fine-tuning resumes from here.
        if checkpoint_manager is not None and jobs[0].trainer.config.kl_tokens and total_samples > 0:
            checkpoint_manager.save_or_warn(jobs, is_stopping=False)

    for job in get_active_jobs(jobs):
        try:
            job.flush_pending_steps()
            job.result = job.trainer.finalize()
        except DivergenceError as error:
            job.mark_failed(error)

    if progress_bar is not None:
        _update_progress(progress_bar, jobs, sample_count=0)


def _open_batches(jobs: Sequence[TrainingJob]) -> Generator[Tensor, None, None]:
    """Return the shuffled batches that the jobs share, each [batch, total width of all sites], on their device."""
    trainer = jobs[0].trainer
    config = trainer.config
    buffer = trainer.buffer.shared_buffer

    # Keeping the dataset in device memory pays off only if it is read more than once.
    free_bytes = 0.0
    if buffer.training_row_count is not None and config.samples > buffer.training_row_count:
        configs = [job.trainer.config for job in jobs]
        model_layouts = [job.trainer.buffer.layout for job in jobs]
        world_size = trainer.distributed.world_size
        free_bytes = estimate_free_bytes(configs, buffer.layout, trainer.device, world_size, model_layouts)
    transfer = create_device_transfer(trainer.device, free_bytes)

    data_seed = config.seed if config.data_seed is None else config.data_seed
    data_rng = spawn_generators(data_seed).data_order

    batch_size = min(config.batch, config.samples)
    return buffer.iterate_batches(batch_size, data_rng, transfer)


def _log_snapshot(job: TrainingJob, validator: Validator) -> None:
    """Log a "validation" record, and a "snapshot" record of the dictionary since the previous snapshot."""
    job.flush_pending_steps()
    firing_rates = job.trainer.pop_firing_rates()
    validation_metrics = validator.compute_metrics(job.trainer)
    if validation_metrics is not None:
        job.log([job.trainer.make_record("validation", validation_metrics)])
    metrics = compute_snapshot_metrics(job.trainer, firing_rates)
    job.log([job.trainer.make_record("snapshot", metrics)])


def _update_progress(
    progress_bar: ProgressBar, jobs: Sequence[TrainingJob], sample_count: int, is_capturing: bool = False
) -> None:
    status_text = jobs[0].status_text if len(jobs) == 1 else ""
    progress_bar.set_status(f"{status_text}  (capturing)" if is_capturing else status_text)
    progress_bar.advance(sample_count)


@contextmanager
def _save_checkpoint_on_error(
    checkpoint_manager: CheckpointManager | None, jobs: Sequence[TrainingJob]
) -> Iterator[None]:
    """Save a checkpoint if the enclosed I/O fails. Use it only between steps, where the trainers are consistent."""
    try:
        yield
    except BaseException as error:
        if checkpoint_manager is not None:
            checkpoint_manager.save_after_error(jobs, error)
        raise
