import pytest
import torch
from torch.testing import assert_close

from sae import UserError
from sae.data.synthetic.toy_model import compute_feature_variance
from sae.superposition import Toy, bias_and_noise, feature_errors, latent_errors
from sae.superposition.perturbation import quantize
from tests.helpers.factories import make_random_sae


@pytest.mark.parametrize("sparsity", [0.0, 0.6, 0.99, [0.0, 0.9, 0.999, 0.8], [0.99, 0.9, 0.999, 0.8]])
def test_feature_errors_importance_sampling_is_unbiased(sparsity):
    torch.manual_seed(0)
    toy = Toy.of(torch.randn(2, 4) * 0.7, 0.1, sparsity=sparsity, importance=[1, 2, 3, 4])
    x = toy.sample(2**21)
    expected = (toy(x) - x).square().mean(0)

    actual = feature_errors(toy) * compute_feature_variance(1 - toy.sparsity)

    assert_close(actual, expected, rtol=0.04, atol=0)


def test_feature_errors_is_accurate_at_maximum_sparsity():
    toy = Toy.of(torch.zeros(2, 3), sparsity=0.99999)
    assert_close(feature_errors(toy), torch.ones(3), rtol=0.02, atol=0)


def test_feature_errors_rejects_one_bit():
    with pytest.raises(UserError, match="from 2 to 32"):
        feature_errors(Toy.of(torch.eye(2), sparsity=0), weight_bits=1)


def test_quantize_uses_symmetric_grid():
    levels = quantize(torch.linspace(-2, 2, 1000), 4).unique()
    assert levels.tolist() == pytest.approx([index * 2 / 7 for index in range(-7, 8)])


def test_latent_errors_increase_with_fewer_bits(trained_run, activations):
    int8_errors = latent_errors(trained_run.sae, activations[:4000], 8)["error"]
    int4_errors = latent_errors(trained_run.sae, activations[:4000], 4)["error"]
    assert 0 < 50 * int8_errors.nanmedian() < int4_errors.nanmedian() < 1


def test_latent_errors_firing_rates_sum_to_l0(trained_run, activations):
    firing_rates = latent_errors(trained_run.sae, activations[:4000], 4)["firing_rate"]
    assert firing_rates.sum() == pytest.approx(trained_run.metrics["l0"], rel=0.05)


def test_bias_and_noise_rejects_sae():
    with pytest.raises(UserError, match="must be a Toy"):
        bias_and_noise(make_random_sae(4, 8))
