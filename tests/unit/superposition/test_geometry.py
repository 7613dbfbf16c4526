import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sae import UserError
from sae.superposition import Toy, dimensionality, gram, overlaps, polytopes, readout


def make_unit_vectors(*degrees):
    return [[math.cos(math.radians(angle)), math.sin(math.radians(angle))] for angle in degrees]


def test_overlaps_excludes_self_similarity():
    expected = {
        "overlap_spread": 3**-0.5,
        "overlap_chance": 2 / 3,
        "nearest_overlap": (0.5 + 3**0.5) / 3,
        "largest_overlap": 3**0.5 / 2,
    }
    assert overlaps(make_unit_vectors(0, 90, 120)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "weights, x, expected_signal, expected_interference",
    [
        (make_unit_vectors(60, 120), [1, 1], [1, 1], [0.5, 0.5]),
        (make_unit_vectors(0, 120, 240), [1, 1, 0], [1, 1, 0], [-0.5, -0.5, -1]),
        ([[2, 0], [1, 0]], [1, 3], [4, 3], [6, 2]),
    ],
)
def test_readout_separates_signal_from_interference(weights, x, expected_signal, expected_interference):
    signal, interference = readout(weights, x)
    assert signal.tolist() == pytest.approx(expected_signal)
    assert interference.tolist() == pytest.approx(expected_interference)


@given(width=st.integers(1, 12), feature_count=st.integers(2, 40))
def test_dimensionality_sums_to_at_most_width(width, feature_count):
    torch.manual_seed(feature_count)
    vectors = torch.randn(feature_count, width) * torch.rand(feature_count, 1)
    assert dimensionality(vectors).sum() <= width + 1e-4


@pytest.mark.parametrize(
    "weights, expected",
    [
        pytest.param(make_unit_vectors(0, 120, 240), {"triangle": 3}, id="triangle"),
        pytest.param(make_unit_vectors(0, 120, 60), {"other": 3}, id="triangle_with_negated_vertex"),
        pytest.param(Toy.of([[0, 0.1]], sparsity=0), {"dropped": 2}, id="small_norms"),
        pytest.param(torch.cartesian_prod(*[torch.tensor([-0.1, 0.1])] * 3), {"other": 8}, id="cube"),
        pytest.param([[1, 0], [0, 1], [0, -1]], {"own dimension": 1, "antipodal pair": 2}, id="two_groups"),
    ],
)
def test_polytopes_classifies_arrangement(weights, expected):
    assert polytopes(weights) == expected


@pytest.mark.parametrize(
    "function, arguments, message",
    [
        (dimensionality, [[1.0, 2.0]], r"shape \(2,\)"),
        (overlaps, [[[1.0, math.nan]]], "NaN"),
        (gram, ["runs/first"], "has type str"),
        (readout, [torch.eye(3), [1, 1]], "each of 3 features"),
    ],
)
def test_geometry_rejects_invalid_input(function, arguments, message):
    with pytest.raises(UserError, match=message):
        function(*arguments)
