import pytest

import sae
from tests.helpers.factories import make_random_sae
from tests.helpers.planted_saes import FEATURES, make_sae_from_directions


@pytest.fixture
def smaller_sae():
    """Latent 8 is a mixture of features 8 and 9."""
    return make_sae_from_directions([*FEATURES[:8], 0.8 * FEATURES[8] + 0.6 * FEATURES[9], FEATURES[10]])


@pytest.fixture
def larger_sae():
    """Latents 10 and 11 are variants of feature 10. The last four have no counterpart in `smaller_sae`."""
    variants = [FEATURES[10] + 0.2 * FEATURES[20], FEATURES[10] - 0.2 * FEATURES[20]]
    return make_sae_from_directions([*FEATURES[:10], *variants, *FEATURES[30:34]])


def test_compare_finds_duplicates_in_one_sae(smaller_sae, larger_sae):
    assert sae.compare(smaller_sae) == {"duplicate_fraction": 0}
    assert sae.compare(larger_sae, details=True) == {"duplicate_fraction": 2 / 16, "duplicates": [[10, 11]]}


def test_compare_finds_splits_of_smaller_sae(smaller_sae, larger_sae):
    metrics = sae.compare(larger_sae, smaller_sae, details=True)

    assert metrics["splits"] == [{"latent": 8, "into": [8, 9]}, {"latent": 9, "into": [10, 11]}]
    assert metrics["shared_fraction"] == pytest.approx(0.9)
    assert metrics["split_fraction"] == pytest.approx(0.2)
    assert metrics["novel_fraction"] == pytest.approx(0.25)


def test_compare_scores_at_chance_when_saes_are_random():
    metrics = sae.compare(make_random_sae(30, 400, seed=1), make_random_sae(30, 400, seed=2))

    assert metrics["agreement"] == pytest.approx(metrics["agreement_chance"], rel=0.03)
    assert metrics["shared_fraction"] == 0


def test_compare_rejects_different_widths(smaller_sae):
    with pytest.raises(sae.UserError, match="widths 30 and 64"):
        sae.compare(smaller_sae, make_random_sae(30, 4))
