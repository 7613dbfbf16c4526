"""Each architecture and layout learns the known structure of synthetic data."""

import pytest
import torch

import sae
from sae.data.synthetic.planted import generate_sparse_dataset
from tests.helpers.factories import FAST_TRAIN_KWARGS

pytestmark = pytest.mark.slow

SHORT_RUN_SAMPLES = 2**18
"""An eighth of the default, with which only the default architecture is trained."""


@pytest.mark.parametrize(
    "settings",
    [
        {"arch": "l1", "samples": None},
        *({"arch": arch} for arch in ("topk", "batchtopk", "matryoshka", "jumprelu", "gated")),
        {"arch": "jumprelu", "estimator": "threshold"},
    ],
    ids=str,
)
def test_default_settings_recover_dictionary_at_target_l0(settings):
    x, true_directions = generate_sparse_dataset(100_000, width=48, feature_count=192, active_count=4, seed=3)

    run = sae.train(x, latents=192, l0=4, device="cpu", quiet=True, **{"samples": SHORT_RUN_SAMPLES} | settings)

    best_cosines = (true_directions @ run.sae.directions.T).amax(1)
    assert run.metrics["l0"] == pytest.approx(4, rel=0.1)
    assert run.metrics["dead_fraction"] < 0.02
    assert best_cosines.mean() > 0.9


def test_skip_connection_improves_transcoder_when_target_is_mostly_linear(activations):
    torch.manual_seed(0)
    target = activations @ torch.randn(32, 12) + activations[:, :12].relu()
    settings = FAST_TRAIN_KWARGS | {"arch": "topk", "samples": 200_000, "target": target}

    plain_run = sae.train(activations, skip=False, **settings)
    skip_run = sae.train(activations, skip=True, **settings)

    assert 0.7 < plain_run.metrics["explained_variance"] < skip_run.metrics["explained_variance"]
    unexplained_variance = (skip_run.sae(activations) - target).square().mean() / target.var(0).mean()
    assert unexplained_variance < 0.03


@pytest.mark.parametrize("arch", ["l1", "batchtopk"])
def test_crosscoder_separates_shared_from_exclusive_features(arch):
    shared, _ = generate_sparse_dataset(40_000, width=24, feature_count=16, active_count=1, seed=1)
    exclusive, _ = generate_sparse_dataset(40_000, width=24, feature_count=16, active_count=1, seed=2)
    sites = {"base": shared, "tuned": 1000 * (shared.flip(1) + exclusive)}

    run = sae.train(sites, **FAST_TRAIN_KWARGS | {"arch": arch, "latents": 40, "l0": 3, "samples": 400_000})

    base_site_fraction = run.sae.site_norms()[:, 0].square()
    exclusive_latent_count = (base_site_fraction < 0.05).sum()
    shared_latent_count = (base_site_fraction > 0.3).sum()
    assert min(run.metrics["explained_variance_by_site"]) > 0.8
    assert exclusive_latent_count >= 14
    assert shared_latent_count >= 14
