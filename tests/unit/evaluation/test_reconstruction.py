import json

import pytest
import torch

import sae
from sae.models import L1
from tests.helpers.factories import make_random_sae


def make_scaled_identity_sae(width, gain):
    """Return an SAE whose output is `gain * x`."""
    model = L1(width, 2 * width).requires_grad_(False)
    model.w_dec.copy_(torch.cat([torch.eye(width), -torch.eye(width)]))
    model.w_enc.copy_(gain * model.w_dec)
    return model


@pytest.mark.parametrize("batch_size", [7, 5000])
def test_evaluate_matches_metric_definitions(batch_size):
    model = make_random_sae(12, 40, bias=-4.0).requires_grad_(False)
    model.b_enc[:5] = -1e4  # Dead latents.
    model.b_enc[5:8] = 1.0  # Dense latents.
    model.centre.fill_(0.5)
    x = torch.randn(3000, 12) * torch.rand(3000, 1) * 3 + 1
    x_hat = model(x)
    x_centred = x - model.centre
    x_hat_centred = x_hat - model.centre
    firing_rates = (model.encode(x) > 0).double().mean(0)
    expected = {
        "explained_variance": 1 - (x - x_hat).square().sum() / (x - x.mean(0)).square().sum(),
        "l0": firing_rates.sum(),
        "dead_fraction": (firing_rates == 0).double().mean(),
        "dense_fraction": (firing_rates > 0.1).double().mean(),
        "cosine_similarity": torch.cosine_similarity(x, x_hat).mean(),
        "shrinkage": x_hat.square().sum() / (x_hat * x).sum(),
        "shrinkage_centred": x_hat_centred.square().sum() / (x_hat_centred * x_centred).sum(),
        "norm_ratio": (x_hat.norm(dim=1) / x.norm(dim=1)).mean(),
        "norm_ratio_centred": (x_hat_centred.norm(dim=1) / x_centred.norm(dim=1)).mean(),
    }

    metrics = sae.evaluate(model, iter(x.split(batch_size)))

    for name, expected_value in expected.items():
        assert metrics[name] == pytest.approx(expected_value.item(), rel=1e-4), name
    histogram = metrics["firing_rate_histogram"]
    first_dense_bin = histogram["log10_edges"].index(-1)
    assert sum(histogram["latents"]) == (firing_rates > 0).sum()
    assert sum(histogram["latents"][first_dense_bin:]) == (firing_rates >= 0.1).sum()


@pytest.mark.parametrize("gain", [1.0, 0.5])
def test_shrinkage_equals_gain_of_scaled_identity(gain):
    x = 10 * torch.randn(500, 6)
    x[0] = 0

    metrics = sae.evaluate(make_scaled_identity_sae(6, gain), x)

    assert metrics["shrinkage"] == pytest.approx(gain)
    assert metrics["norm_ratio"] == pytest.approx(gain)
    assert metrics["cosine_similarity"] == pytest.approx(1)
    assert (metrics["explained_variance"] == 1) == (gain == 1)


def test_explained_variance_is_zero_when_sae_predicts_large_mean():
    x = torch.randn(5000, 6) + 1e4
    model = L1(6, 3).requires_grad_(False)
    model.b_dec.copy_(x.double().mean(0))

    metrics = sae.evaluate(model, x)

    assert metrics["explained_variance"] == pytest.approx(0, abs=1e-5)
    assert metrics["l0"] == 0
    assert metrics["dead_fraction"] == 1


def test_evaluate_counts_and_excludes_non_finite_rows():
    x = torch.ones(10, 6)
    x[3, 1] = torch.nan

    metrics = sae.evaluate(L1(6, 3), x)

    assert metrics["rows"] == 9
    assert metrics["non_finite_rows"] == 1


def test_evaluate_returns_valid_json_when_variance_is_zero():
    metrics = sae.evaluate(L1(6, 3), torch.ones(10, 6))

    assert metrics["explained_variance"] is None
    json.dumps(metrics, allow_nan=False)


def test_evaluate_selects_held_out_rows_when_rows_equals_eval_rows(trained_run, activations):
    metrics = sae.evaluate(trained_run.sae, activations, rows=trained_run.config.eval_rows)

    assert metrics.items() <= trained_run.metrics.items()


@pytest.mark.parametrize("period", [128, 5])
@pytest.mark.parametrize("batch_size", [100, 5000])
def test_evaluate_scores_sink_rows_separately(period, batch_size):
    model = make_random_sae(12, 40).requires_grad_(False)
    x = torch.randn(4200, 12)
    sink_mask = torch.arange(len(x)) % period == 0
    x[sink_mask, 0] += 500
    errors = (x - model(x)).square().sum(1)
    sink_deviations = (x[sink_mask] - x[~sink_mask].mean(0)).square().sum()
    ordinary_metrics = sae.evaluate(model, x[~sink_mask])

    metrics = sae.evaluate(model, iter(x.split(batch_size)))

    for name in ("explained_variance", "explained_variance_per_dimension", "l0", "shrinkage", "rows"):
        assert metrics[name] == pytest.approx(ordinary_metrics[name], rel=1e-4), name
    assert metrics["sink_rows"] == sink_mask.sum()
    assert metrics["non_finite_rows"] == 0
    assert metrics["sink_l0"] == pytest.approx(model.encode(x[sink_mask]).count_nonzero() / sink_mask.sum())
    expected = 1 - errors[sink_mask].sum() / sink_deviations
    assert metrics["sink_explained_variance"] == pytest.approx(expected.item(), rel=1e-4)
    expected = 1 - errors.sum() / (x - x.mean(0)).square().sum()
    assert metrics["explained_variance_with_sinks"] == pytest.approx(expected.item(), rel=1e-4)


def test_explained_variance_per_dimension_counts_massive_dimension_once():
    model = make_scaled_identity_sae(5, 1.0)
    model.w_dec[:, 1:] = 0
    x = torch.randn(3000, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor([1000, 1, 1, 1, 0])

    metrics = sae.evaluate(model, x)

    assert metrics["explained_variance"] > 0.999
    assert metrics["explained_variance_per_dimension"] == pytest.approx(1 / 4, abs=0.01)
