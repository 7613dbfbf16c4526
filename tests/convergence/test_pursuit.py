"""Training the pursuit architecture on inputs that are far from zero mean and unit scale."""

import pytest
import torch

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unnormalized_activations(activations):
    return 300 * activations + 1000


@pytest.fixture(scope="module")
def pursuit_run(unnormalized_activations, tmp_path_factory):
    settings = FAST_TRAIN_KWARGS | {"samples": 100_000}
    return sae.train(unnormalized_activations, arch="pursuit", out=tmp_path_factory.mktemp("pursuit"), **settings)


def test_pursuit_recovers_ground_truth_features(pursuit_run, unnormalized_activations, planted_dataset):
    true_directions = planted_dataset[1]

    assert sae.evaluate(pursuit_run.folder, unnormalized_activations, true_directions)["mcc"] > 0.97


def test_pursuit_reconstructs_at_target_l0(pursuit_run):
    assert pursuit_run.metrics["explained_variance"] > 0.98
    assert pursuit_run.metrics["l0"] == pytest.approx(3, rel=0.1)


def test_pursuit_output_is_unchanged_when_reloaded(pursuit_run, unnormalized_activations):
    x = unnormalized_activations[:100]

    assert torch.equal(sae.load(pursuit_run.folder)(x), pursuit_run.sae(x))


def test_pursuit_keeps_reconstruction_quality_when_fine_tuned(pursuit_run, unnormalized_activations):
    fine_tuned_run = sae.train(unnormalized_activations, init=pursuit_run.folder, samples=2000, quiet=True)

    assert fine_tuned_run.metrics["explained_variance"] > 0.97
