"""Interrupting a run at chosen steps, and resuming it."""

import itertools
import signal

from sae.runs.checkpoint_manager import CheckpointManager


def interrupt_at_steps(monkeypatch, *steps, signal_number=signal.SIGINT):
    """Send this process `signal_number` the first time that a run with an output directory completes each step."""
    original_save_if_due = CheckpointManager.save_if_due
    remaining_steps = set(steps)

    def signal_then_save_if_due(self, jobs):
        step = max(job.trainer.step_count for job in jobs)
        if step in remaining_steps:
            remaining_steps.remove(step)
            signal.raise_signal(signal_number)
        original_save_if_due(self, jobs)

    monkeypatch.setattr(CheckpointManager, "save_if_due", signal_then_save_if_due)


def retry_until_finished(function, *args, **kwargs):
    """Repeat a call after each KeyboardInterrupt, as a job scheduler would. Returns (result, interruption count)."""
    for interruption_count in itertools.count():
        try:
            return function(*args, **kwargs), interruption_count
        except KeyboardInterrupt:
            continue
