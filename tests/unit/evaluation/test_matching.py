import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import normalize

from sae.evaluation import matching


@given(query_count=st.integers(1, 60), key_count=st.integers(1, 60), width=st.integers(2, 9), absolute=st.booleans())
def test_match_directions_finds_optimal_assignment(query_count, key_count, width, absolute):
    torch.manual_seed(query_count)
    queries = normalize(torch.randn(query_count, width), dim=1)
    keys = normalize(torch.randn(key_count, width), dim=1)
    similarities = (queries @ keys.T).abs() if absolute else (queries @ keys.T).relu()
    expected_sum = similarities[linear_sum_assignment(similarities, maximize=True)].sum().item()

    cosines, matched_keys = matching.match_directions(queries, keys, absolute)

    assert cosines.sum().item() == pytest.approx(expected_sum, abs=1e-4)
    assert len(matched_keys[matched_keys != matching.UNMATCHED].unique()) == (cosines > 0).sum()


def test_match_directions_matches_every_query_when_candidates_coincide(monkeypatch):
    monkeypatch.setattr(matching, "CANDIDATE_COUNT", 2)
    torch.manual_seed(0)
    queries = normalize(torch.rand(30, 8), dim=1)
    identical_keys = queries[:1].expand(30, 8)

    cosines, _ = matching.match_directions(queries, identical_keys)

    assert cosines.sum() == pytest.approx((queries @ queries[0]).sum())
