import pytest
import torch

import sae
from tests.helpers.factories import make_random_sae
from tests.helpers.planted_saes import FEATURES, make_hierarchical_data, make_sae_from_directions


def test_true_dictionary_scores_one_when_permuted_and_rescaled():
    x = make_hierarchical_data()
    model = make_sae_from_directions(FEATURES[torch.randperm(64)])

    metrics = sae.evaluate(model, x, 3 * FEATURES.numpy(), firing=x > 0)

    for name in ("mcc", "mean_max_cosine", "mcc_absolute", "uniqueness", "precision", "recall", "f1", "f1_by_latent"):
        assert metrics[name] == pytest.approx(1), name
    assert metrics["verdicts"]["found"] == 64
    assert metrics["true_l0"] == pytest.approx(metrics["l0"])


@pytest.mark.parametrize("latent_count", [64, 2048])
def test_random_sae_scores_at_chance(latent_count):
    metrics = sae.evaluate(make_random_sae(48, latent_count), sae.World(features=512, width=48), rows=4000)

    assert metrics["mcc"] == pytest.approx(metrics["mcc_chance"], rel=0.03)
    assert metrics["f1"] < 0.1
    assert metrics["verdicts"]["missed"] == 512


@pytest.mark.parametrize("copy_count", [1, 16])
@pytest.mark.parametrize("row_count", [20, 5000])
def test_per_feature_scores_are_low_when_sae_finds_8_of_128_features(copy_count, row_count):
    world = sae.World(features=128, width=128, bias=0, zipf=2)
    model = make_sae_from_directions(world.truth.directions[:8].repeat(copy_count, 1))

    metrics = sae.evaluate(model, world, rows=row_count)

    assert max(metrics["mcc"], metrics["f1"], metrics["mean_max_cosine"]) < 0.1
    # An average over latents does not penalize missed features, so it is not the main metric.
    assert metrics["f1_by_latent"] > 0.3


def test_negated_directions_count_only_in_absolute_mcc():
    metrics = sae.evaluate(make_sae_from_directions(-FEATURES), make_hierarchical_data(), FEATURES)

    assert metrics["mcc"] == 0
    assert metrics["mcc_absolute"] == 1
    assert "f1" not in metrics


def test_precision_and_recall_match_definitions_when_rows_are_non_finite():
    x = make_hierarchical_data()
    x[::7] = torch.nan
    # The parent's latent fires on the child, and the child's latent on the parent.
    encoder = FEATURES.clone()
    encoder[[0, 1]] = FEATURES[[1, 0]]
    child_fraction = (x[:, 1].nansum() / x[:, 0].nansum()).item()

    metrics = sae.evaluate(make_sae_from_directions(FEATURES, encoder), x, FEATURES, firing=x, details=True)

    parent, child = metrics["features"][:2]
    assert (parent["precision"], parent["recall"]) == pytest.approx((1, child_fraction))
    assert (child["precision"], child["recall"]) == pytest.approx((child_fraction, 1))
    assert parent["f1"] == pytest.approx(2 * child_fraction / (1 + child_fraction))
    assert (parent["verdict"], child["verdict"]) == ("missed", "missed")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"truth": torch.ones(64, 5)}, "Transpose"),
        ({"truth": FEATURES[:5, :5]}, r"not \[features, 64\]"),
        ({"truth": FEATURES * (torch.arange(64) != 3)}, "Row 3 of the ground truth"),
        ({"truth": "missing.npy"}, "does not exist"),
        ({"truth": FEATURES, "firing": FEATURES}, r"which is \(6000, 64\)"),
        ({"truth": FEATURES, "firing": "missing.npy"}, "Cannot read"),
        ({"firing": FEATURES}, "--truth"),
    ],
)
def test_evaluate_rejects_invalid_ground_truth(arguments, message):
    with pytest.raises(sae.UserError, match=message):
        sae.evaluate(make_sae_from_directions(FEATURES), make_hierarchical_data(), **arguments)


def test_unmatched_feature_has_nearest_latent():
    directions = torch.nn.functional.normalize(torch.stack([FEATURES[0], 2 * FEATURES[1] + FEATURES[2]]), dim=1)

    metrics = sae.evaluate(make_sae_from_directions(directions), make_hierarchical_data(), FEATURES, details=True)

    feature = metrics["features"][2]
    assert (feature["match"], feature["nearest"]) == (None, 1)
    assert feature["nearest_cosine"] == pytest.approx(5**-0.5)
