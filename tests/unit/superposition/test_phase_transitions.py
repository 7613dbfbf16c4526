import pytest
import torch
from torch.testing import assert_close

from sae.data.synthetic.toy_model import compute_feature_variance
from sae.superposition import Toy, feature_errors, phase_costs


def test_phase_costs_are_equal_at_triple_point():
    assert phase_costs(4 / 7, 1.0).tolist() == pytest.approx([(4 / 7) ** 2 / 3] * 3)


def test_phase_costs_match_measured_losses():
    rate = 0.3
    second_dropped = Toy.of([[1, 0]], b=[0, rate / 2], sparsity=1 - rate)
    first_dropped = Toy.of([[0, 1]], b=[rate / 2, 0], sparsity=1 - rate)
    shared = Toy.of([[1, -1]], sparsity=1 - rate)
    errors = torch.stack([feature_errors(toy) for toy in (second_dropped, first_dropped, shared)])
    measured_losses = errors @ torch.tensor([1, 2.5]) * compute_feature_variance(rate)

    assert_close(measured_losses, phase_costs(rate, 2.5), rtol=0.03, atol=0)
