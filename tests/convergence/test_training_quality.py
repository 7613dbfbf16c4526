"""Whether training recovers features and reaches the requested sparsity."""

import pytest
import torch

import sae
from sae.kernels.cpu.threshold_selection import MAX_SPARSE_DENSITY
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.training import filter_records

pytestmark = pytest.mark.slow


def test_train_recovers_planted_dictionary(trained_run, planted_dataset):
    _, true_directions = planted_dataset

    assert (true_directions @ trained_run.sae.directions.T).amax(1).mean() > 0.9
    assert trained_run.metrics["l0"] == pytest.approx(3, rel=0.1)


def test_train_is_sparse_from_first_step(activations):
    run = sae.train(activations, **FAST_TRAIN_KWARGS | {"latents": 512, "l0": 4, "samples": 25_600})

    l0_values = [record["l0"] for record in filter_records(run.history, "train")]
    assert len(l0_values) == 100
    assert l0_values[0] == pytest.approx(4, rel=0.25)
    assert max(l0_values) < MAX_SPARSE_DENSITY * 512 / 2


@pytest.mark.parametrize("l0", [1.5, 8, 24])
def test_sparsity_controller_reaches_target_l0(activations, l0):
    run = sae.train(activations, **FAST_TRAIN_KWARGS | {"l0": l0, "samples": 200_000})

    assert run.metrics["l0"] == pytest.approx(l0, rel=0.1)


def test_fixed_coefficient_determines_l0(activations):
    settings = FAST_TRAIN_KWARGS | {"l0": None, "samples": 50_000}

    weak_run = sae.train(activations, coefficient=0.25, **settings)
    strong_run = sae.train(activations, coefficient=4, **settings)

    assert {record["coefficient"] for record in filter_records(weak_run.history, "train")} == {0.25}
    assert weak_run.metrics["l0"] > 2 * strong_run.metrics["l0"]


@pytest.mark.parametrize("scale, offset", [(1e-3, 0), (1e4, 0), (1, 100)])
def test_train_quality_is_invariant_to_affine_change_of_data(trained_run, activations, scale, offset):
    run = sae.train(activations * scale + offset, config=trained_run.folder / "config.toml", quiet=True)

    for name in ("explained_variance", "dead_fraction"):
        assert run.metrics[name] == pytest.approx(trained_run.metrics[name], abs=0.04)


def test_train_tolerates_outliers_and_non_finite_samples(trained_run, activations, capsys):
    corrupted = activations.clone()
    corrupted[::500] *= 1000
    corrupted[1::500, 3] = torch.nan

    run = sae.train(corrupted, config=trained_run.folder / "config.toml", quiet=True)

    explained_variance = sae.evaluate(run.sae, activations)["explained_variance"]
    assert explained_variance > trained_run.metrics["explained_variance"] - 0.04
    assert run.metrics["outlier_samples"] > 300
    assert run.metrics["non_finite_samples"] > 300
    warnings = capsys.readouterr().err
    assert "NaN" in warnings
    assert "outlier" in warnings


@pytest.mark.parametrize("arch", ["l1", "topk", "batchtopk", "jumprelu", "gated", "pursuit"])
def test_recycle_with_untangle_improves_recovery_when_features_are_hierarchical(arch):
    dataset = sae.World(features=128, width=96, roots=6, depth=2, min_rate=0.008, rows=100_000, seed=5)
    settings = {"arch": arch, "latents": 128, "l0": 5, "samples": 200_000, "device": "cpu", "quiet": True}
    # Both are on by default for the other architectures.
    enabling_settings = {"untangle": 10, "recycle": 0.03} if arch == "topk" else {}

    baseline_run = sae.train(dataset, **settings, untangle=0, recycle=0)
    run = sae.train(dataset, **settings, **enabling_settings)

    assert run.metrics["mcc"] > baseline_run.metrics["mcc"] + 0.01


def test_unshrink_removes_shrinkage_without_changing_active_latents(activations):
    settings = FAST_TRAIN_KWARGS | {"samples": 100_000}

    uncorrected = sae.train(activations, unshrink=False, **settings)
    corrected = sae.train(activations, **settings)

    assert "before_unshrinking" not in uncorrected.metrics
    assert corrected.metrics["before_unshrinking"].items() <= uncorrected.metrics.items()
    assert uncorrected.metrics["shrinkage_centred"] < 0.95
    assert corrected.metrics["shrinkage_centred"] == pytest.approx(1, abs=0.01)
    assert corrected.metrics["explained_variance"] > uncorrected.metrics["explained_variance"]
    changed_mask = (uncorrected.sae.encode(activations) > 0) != (corrected.sae.encode(activations) > 0)
    assert changed_mask.sum() <= 2  # Rounding can move a pre-activation across zero.
    assert torch.equal(uncorrected.sae.directions, corrected.sae.directions)
