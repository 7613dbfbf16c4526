"""The message with which a run starts, and the warnings with which it ends."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from sae.dashboards.diagnostics import OUTLIER_CHECK_NAME, check_data_and_l0
from sae.runs.training_job import TrainingJob
from sae.training.trainer import Trainer


def format_start_message(trainers: Sequence[Trainer], resumed_from: Path | None) -> str:
    """Describe what is about to be trained, where, and on how much data."""
    config = trainers[0].config
    buffer = trainers[0].buffer.shared_buffer
    world_size = trainers[0].distributed.world_size

    if len(trainers) > 1:
        distinct_layouts = dict.fromkeys(str(trainer.buffer.layout) for trainer in trainers)
        subject = f"{len(trainers)} SAEs of width {' or '.join(distinct_layouts)}"
    else:
        subject = f"{config.latents:,} {config.arch} latents of width {buffer.layout}"
        if config.coefficient is None:
            subject += f" to L0 {config.l0:g}"

    location = f"in {world_size} processes" if world_size > 1 else f"on {config.device}"

    passes = buffer.describe_passes(config.samples)
    message = (
        f"Training {subject} {location}: {config.samples:,} samples, {passes}, with {config.eval_rows:,} held out."
    )
    if resumed_from is not None:
        message += f" Resuming from {resumed_from}."
    return message


def describe_exhausted_data(sample_count: int, planned_sample_count: int, is_captured: bool) -> tuple[str, str]:
    """Return the problem and the remedy for a stream that ended before the learning rate schedule did."""
    problem = (
        f"The data ran out after {sample_count:,} of {planned_sample_count:,} samples, "
        "before the learning rate had decayed."
    )
    if is_captured:
        return problem, "Pass more text, or lower --tokens and --samples."
    remedy = f"Set samples={sample_count}, or pass an array or a cache, which can be read more than once."
    return problem, remedy


def collect_warnings(job: TrainingJob, *, has_explicit_samples: bool, is_captured: bool) -> list[str]:
    """Return the ways in which a finished job differs from what the user asked for or would expect.

    Args:
        has_explicit_samples: Whether the user set `samples`. Data that runs out is then an error, not a warning.
        is_captured: Whether the activations come from a model, in which case `tokens` sets the run's length.
    """
    trainer = job.trainer
    settings = asdict(trainer.config.to_train_config())
    checks = check_data_and_l0(settings, job.history)
    # A few outliers pass their check, but the user should still learn that training altered them.
    warnings = [check.message for check in checks if check.status == "failed" or check.name == OUTLIER_CHECK_NAME]
    if trainer.config.batch > trainer.config.samples > 0:
        warnings.append(
            f"--batch is {trainer.config.batch:,} but --samples is only {trainer.config.samples:,}, so the run took "
            "one step. Lower --batch or raise --samples."
        )
    if has_explicit_samples:
        return warnings

    if trainer.sample_count < trainer.config.samples:
        problem, remedy = describe_exhausted_data(trainer.sample_count, trainer.config.samples, is_captured)
        warnings.append(f"{problem} {remedy}")
    elif trainer.buffer.is_streaming and not is_captured:
        warnings.append(
            f"Stopped after the default {trainer.sample_count:,} samples of the stream. Set samples= to use more."
        )
    return warnings
