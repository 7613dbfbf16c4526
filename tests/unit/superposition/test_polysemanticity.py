import pytest
import torch
from torch.testing import assert_close

from sae import UserError
from sae.superposition import Toy, features_per_unit, neuron_damage, unit_weights

NEURON_WEIGHTS = [[0.7, 0.6, -0.4]]


def test_unit_weights_recovers_weights_despite_offset():
    toy = Toy.of(NEURON_WEIGHTS, sparsity=0.5)
    x = toy.sample(100)
    assert_close(unit_weights(toy.hidden(x) + 5, x), toy.W, atol=1e-4, rtol=0)


def test_unit_weights_rejects_different_row_counts():
    with pytest.raises(UserError, match="same rows"):
        unit_weights(torch.ones(3, 2), torch.ones(4, 2))


@pytest.mark.parametrize("share, expected_count", [(0.25, 3), (0.9, 1)])
def test_features_per_unit_counts_weights_above_share(share, expected_count):
    assert features_per_unit(NEURON_WEIGHTS, share).item() == expected_count


@pytest.mark.parametrize("pass_targets", [True, False])
def test_neuron_damage_affects_only_features_that_use_neuron(pass_targets):
    toy = Toy.of([[1.0, -1, 0], [0, 0, 1]], sparsity=0.9)
    x = toy.sample(5000)

    damage = neuron_damage(toy.hidden(x), toy.read, x if pass_targets else None)

    assert torch.equal(damage > 0.05, toy.W != 0)
