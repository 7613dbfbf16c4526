import pytest
import torch
from torch.nn.functional import normalize

from sae.config.schemas import TrainConfig
from sae.data.ground_truth import GroundTruth
from sae.runs.run_evaluation import compute_snapshot_metrics
from tests.helpers.training import make_trainer


def test_snapshot_compares_directions_in_raw_units():
    activations = torch.randn(2000, 16, generator=torch.Generator().manual_seed(0))
    activations[:, 0] *= 100
    trainer = make_trainer(activations, TrainConfig(latents=8, l0=2, samples=1000))
    column_gains = trainer.normalizer.column_gains
    trainer.buffer.truth = GroundTruth(normalize(trainer.model.w_dec.detach() / column_gains, dim=1))

    metrics = compute_snapshot_metrics(trainer, firing_rates=torch.zeros(8))

    assert column_gains[0] < 0.1
    assert metrics["mean_max_cosine"] == pytest.approx(1, abs=1e-5)
