"""Default training on data with massive dimensions, sink rows, a large mean or drift."""

import pytest
import torch
from torch.testing import assert_close

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.training import filter_records

pytestmark = pytest.mark.slow

SETTINGS = FAST_TRAIN_KWARGS | {"samples": 50_000}


def compute_explained_variance(x, x_hat):
    return 1 - ((x - x_hat).square().sum() / (x - x.mean(0)).square().sum()).item()


def assert_log_matches_evaluation(run):
    last_records = filter_records(run.history, "train")[-4:-1]
    for name in ("explained_variance", "explained_variance_per_dimension", "shrinkage", "shrinkage_centred"):
        logged = sum(record[name] for record in last_records) / len(last_records)
        assert logged == pytest.approx(run.metrics[name], abs=0.04), name


@pytest.fixture(scope="module")
def massive_activations(activations):
    return activations * torch.tensor([1000] + [1] * 31)


@pytest.mark.parametrize("arch", ["l1", "topk", "gated", "pursuit"])
def test_train_learns_ordinary_dimensions_beside_massive_one(activations, massive_activations, arch, tmp_path):
    expected = sae.train(activations, arch=arch, unshrink=False, **SETTINGS).metrics["explained_variance"]

    run = sae.train(massive_activations, arch=arch, unshrink=False, out=tmp_path, report=False, **SETTINGS)

    x = massive_activations[:4000]
    x_hat = sae.load(tmp_path)(x).detach()
    assert compute_explained_variance(x[:, 1:], x_hat[:, 1:]) > expected - 0.15
    assert run.metrics["explained_variance"] > expected - 0.05
    assert_log_matches_evaluation(run)


@pytest.mark.parametrize("arch", ["topk", "pursuit"])
def test_fine_tuning_keeps_function_of_sae_with_massive_dimension(massive_activations, arch, tmp_path):
    pretrained = sae.train(massive_activations, arch=arch, **FAST_TRAIN_KWARGS).sae
    if arch == "topk":
        pretrained = sae.load(sae.export(pretrained, "saelens", tmp_path / "exported"))

    run = sae.train(massive_activations[:5000], init=pretrained, samples=1, lr=1e-12, device="cpu", quiet=True)

    assert_close(run.sae.w_dec, pretrained.w_dec, rtol=1e-3, atol=1e-4)


def test_train_describes_ordinary_rows_when_a_fifth_are_sinks(activations):
    expected = sae.train(activations, arch="batchtopk", **SETTINGS).metrics["explained_variance"]
    x = activations.clone()
    x[::5, :2] += 500

    run = sae.train(x, arch="batchtopk", **SETTINGS)

    assert run.metrics["explained_variance"] == pytest.approx(expected, abs=0.04)
    assert run.metrics["l0"] == pytest.approx(3, rel=0.1)
    assert run.metrics["outlier_samples"] == pytest.approx(10_000, rel=0.05)
    assert_log_matches_evaluation(run)


@pytest.mark.parametrize("arch", ["l1", "topk", "gated"])
def test_fine_tuning_keeps_quality_when_centre_is_zero_and_mean_is_large(activations, arch, tmp_path):
    x = activations + 10
    first_run = sae.train(x, arch=arch, **SETTINGS)
    imported = sae.load(sae.export(first_run.sae, "saelens", tmp_path / "exported"))

    run = sae.train(x, init=imported, samples=30_000, unshrink=False, device="cpu", quiet=True)

    before = first_run.metrics.get("before_unshrinking", first_run.metrics)
    assert run.metrics["explained_variance"] > before["explained_variance"] - 0.02
    assert_log_matches_evaluation(run)


@pytest.mark.parametrize("arch", ["topk", "batchtopk"])
def test_topk_fits_the_rows_within_distant_clusters(activations, arch):
    run = sae.train(torch.cat([activations, activations + 10]), **SETTINGS | {"arch": arch, "samples": 76_000})

    assert sae.evaluate(run.sae, activations, rows=4096)["explained_variance"] > -0.2


@pytest.mark.parametrize("seed", range(3))
def test_train_fits_both_halves_of_shifted_stream(activations, monkeypatch, seed):
    monkeypatch.setattr("sae.data.buffer.STREAM_BUFFER_BYTES", 1)
    x = torch.cat([activations, activations + 10])

    run = sae.train(iter(x.split(2000)), **SETTINGS | {"arch": "topk", "samples": 76_000, "eval_rows": 2000}, seed=seed)

    assert run.metrics["outlier_samples"] < 2000
    assert sae.evaluate(run.sae, x, rows=8192)["explained_variance"] > 0.98
