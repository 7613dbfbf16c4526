import pytest
import torch

from sae.superposition.induction import compute_causal_effect, compute_head_scores


def test_compute_causal_effect_is_fraction_of_accuracy_lost():
    assert round(compute_causal_effect(0.92, 0.31), 3) == 0.663


def test_compute_causal_effect_is_none_when_baseline_is_zero():
    assert compute_causal_effect(0, 0) is None


@pytest.mark.parametrize("attention_offset, expected_scores", [(1, [1, 0]), (4, [0, 1]), (5, [0, 0])])
def test_compute_head_scores_detects_attention_offset(attention_offset, expected_scores):
    attended_positions = (torch.arange(11) - attention_offset).clamp_min(0)
    pattern = torch.eye(11)[attended_positions]

    scores = compute_head_scores(pattern, length=5)

    assert [round(score.item()) for score in scores] == expected_scores
