"""Construction of trainers, and direct access to resampling."""

import torch

from sae.data.buffer import open_buffer
from sae.data.readers import open_data
from sae.runs.training_job import TrainingJob
from sae.runs.training_loop import run_training_loop
from sae.training.resampling import compute_resampling_targets
from sae.training.resolved_config import resolve_config
from sae.training.trainer import Trainer


def make_trainer(activations, config, device="cpu", target=None):
    buffer = open_buffer(open_data(activations, target), None)
    return Trainer(buffer, resolve_config(config, buffer, torch.device(device)))


def train_to_completion(trainer):
    """Run the training loop, and return the finished `TrainingJob`."""
    job = TrainingJob(trainer)
    run_training_loop([job])
    assert job.failure is None
    return job


def filter_records(history, event):
    return [record for record in history if record["event"] == event]


@torch.no_grad()
def resample_latents(trainer, latent_indices, activations):
    """Reinitialize latents from normalized `activations`, and return how many were reinitialized."""
    x, target = trainer.model.layout.split(activations)
    codes, x_hat = trainer.model.run(x)
    targets = compute_resampling_targets(trainer.model, codes, target, x_hat, trainer.config.resample)
    return trainer.resampler.reinitialize_latents(latent_indices, x, targets)
