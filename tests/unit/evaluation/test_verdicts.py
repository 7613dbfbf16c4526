import pytest

import sae
from tests.helpers.planted_saes import FEATURES, make_faulty_sae, make_hierarchical_data, make_sae_from_directions


def compute_feature_records(model, with_firing):
    x = make_hierarchical_data()
    return sae.evaluate(model, x, FEATURES, firing=x if with_firing else None, details=True)["features"]


@pytest.mark.parametrize("with_firing", [False, True])
@pytest.mark.parametrize(
    "fault, expected",
    [
        ("none", {}),
        ("rare extra latents", {}),
        ("missed", {9: ("missed", [], [])}),
        ("split", {0: ("split", [0, 64], [])}),
        ("merged", {9: ("merged", [9], [63]), 63: ("merged", [9], [9])}),
        ("absorbed", {0: ("absorbed", [0, 1], [1]), 1: ("merged", [1], [0])}),
        ("partly absorbed", {0: ("absorbed", [0, 1], [1])}),
        ("fully absorbed", {0: ("absorbed", [1, 2], [1, 2]), 1: ("merged", [1], [0]), 2: ("merged", [2], [0])}),
    ],
)
def test_classify_features_identifies_planted_fault(fault, expected, with_firing):
    records = compute_feature_records(make_faulty_sae(fault), with_firing)

    actual = {
        feature: (record["verdict"], record["latents"], record["with"])
        for feature, record in enumerate(records)
        if record["verdict"] != "found"
    }
    assert actual == expected


@pytest.mark.parametrize("with_firing, expected", [(False, "missed"), (True, "found")])
def test_partial_match_is_found_only_when_firing_confirms_it(with_firing, expected):
    decoder = FEATURES.clone()
    decoder[9] = 0.8 * FEATURES[9] + 0.6 / 8

    records = compute_feature_records(make_sae_from_directions(decoder, FEATURES), with_firing)

    assert records[9]["verdict"] == expected
