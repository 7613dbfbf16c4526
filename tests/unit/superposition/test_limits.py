import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sae.superposition import limits, overlaps


def test_overlap_chance_bounds_random_directions():
    torch.manual_seed(0)
    measured = overlaps(torch.randn(2500, 400), 0.15)

    bound = limits.overlap_chance(400, 0.15)

    assert bound == 2 * math.exp(-400 * 0.15**2 / 2)
    assert 0 < measured["overlap_chance"] < bound
    assert measured["overlap_spread"] == pytest.approx(400**-0.5, rel=0.01)


def test_guaranteed_matches_known_values():
    counts = [limits.guaranteed(768, tolerance) for tolerance in (0.1, 0.15, 0.2, 0.25, 0.3)]
    assert counts == pytest.approx([6.8, 75, 2165, 1.6e5, 3.2e7], rel=0.02)
    assert [round(limits.guaranteed(width, 0.1, constant=1)) for width in (512, 1000)] == [167, 22_026]


@pytest.mark.parametrize(
    "sparsity, overlap, snr, expected", [(0.99, 0.1, 1, 10_000), (0.99, 0.1, 2, 2500), (0, 0.2, 1, 25)]
)
def test_decoding_ceiling_matches_known_values(sparsity, overlap, snr, expected):
    assert limits.decoding_ceiling(sparsity, overlap, snr) == pytest.approx(expected)


def test_leak_is_16_percent_at_one_standard_deviation():
    assert round(limits.leak(0.3, 0.3), 2) == 0.16


def test_silencing_bias_approximates_maximum_of_gaussians():
    torch.manual_seed(0)
    mean_maximum = torch.randn(50, 100_000).amax(1).mean()
    assert mean_maximum == pytest.approx(limits.silencing_bias(100_000, 1), rel=0.1)


@given(width=st.integers(1, 12), feature_count=st.integers(2, 40))
def test_welch_overlap_bounds_any_directions(width, feature_count):
    torch.manual_seed(feature_count)
    vectors = torch.randn(feature_count, width) * torch.rand(feature_count, 1)
    assert overlaps(vectors)["overlap_spread"] >= limits.welch_overlap(width, feature_count) - 1e-5


def test_welch_bound_is_attained_by_triangle():
    assert limits.welch_overlap(2, 3) == pytest.approx(0.5)
    assert limits.welch_limit(2, 0.5) == pytest.approx(3)


def test_welch_limit_is_infinite_when_tolerance_reaches_random_overlap():
    assert limits.welch_limit(100, 0.1) == math.inf
