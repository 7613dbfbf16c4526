import pytest
import torch

import sae
from tests.helpers.planted_saes import FEATURES, make_hierarchical_data, make_sae_from_directions


def test_latent_metrics_recover_gain_and_firing_rate_of_each_latent():
    x = make_hierarchical_data()
    x[:, 63] = 0
    gains = torch.linspace(0.5, 1.5, 64)
    model = make_sae_from_directions(FEATURES, gains[:, None] * FEATURES, threshold=0.0)

    latent_metrics = sae.evaluate(model, x, details=True)["latents"]

    assert latent_metrics["shrinkage"][:63] == pytest.approx(gains[:63].tolist(), rel=1e-4)
    assert latent_metrics["shrinkage"][63] is None
    assert latent_metrics["firing_rate"] == pytest.approx(x.mean(0).tolist())
