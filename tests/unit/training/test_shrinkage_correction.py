import pytest
import torch
from torch.testing import assert_close

from sae.training.shrinkage_correction import correct_shrinkage
from tests.helpers.factories import LAYOUTS, make_random_sae

LATENT_COUNT = 12
SAMPLE_COUNT = 6000


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_correct_shrinkage_matches_least_squares(layout_name):
    layout, skip = LAYOUTS[layout_name]
    model = make_random_sae(layout, LATENT_COUNT, bias=0.0, skip=skip).requires_grad_(False)
    activations = torch.randn(SAMPLE_COUNT, sum(layout.sites))
    x, target = layout.split(activations)
    if layout.is_transcoder:
        target.mul_(0.1).add_(model(x) + model.encode(x) * torch.rand(LATENT_COUNT) @ model.w_dec)
    else:
        model.w_enc.copy_(0.5 * model.w_dec)
    z = model.encode(x)
    x_hat = model(x)
    # One regressor for each latent's gain and for each element of the bias: [samples, regressors, d_out].
    bias_regressors = torch.eye(model.out_width).expand(SAMPLE_COUNT, -1, -1)
    regressors = torch.cat([z[:, :, None] * model.w_dec, bias_regressors], dim=1)
    solution = torch.linalg.lstsq(regressors.mT.flatten(0, 1), (target - x_hat).flatten()).solution

    correct_shrinkage(model, activations.split(2500))

    assert_close(model.encode(x), z * (1 + solution[:LATENT_COUNT]), rtol=0.01, atol=1e-5)
    assert_close(model(x), x_hat + solution @ regressors, rtol=0, atol=0.02)
