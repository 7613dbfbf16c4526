"""Feature 0 is a parent. Exactly one of its children, features 1 to 4, fires with it."""

import pytest
import torch
from torch.nn.functional import normalize

from sae.codes import Codes
from sae.models.pursuit import Pursuit
from sae.training import unmerging
from sae.training.absorption_penalty import find_parents
from sae.training.firing_statistics import FiringStatistics

SAMPLE_COUNT = 2000
FEATURES = torch.eye(32)[:6]
PARENT, CHILD_1, CHILD_2, CHILD_3, CHILD_4, UNRELATED = FEATURES


def sample_activations(child_probabilities=(1, 1, 1, 1)):
    torch.manual_seed(0)
    magnitudes = torch.zeros(SAMPLE_COUNT, len(FEATURES))
    parent_rows = torch.arange(0, SAMPLE_COUNT, 5)
    children = 1 + torch.multinomial(torch.tensor(child_probabilities).float(), len(parent_rows), replacement=True)
    magnitudes[parent_rows, 0] = 5 + 0.7 * torch.randn(len(parent_rows))
    magnitudes[parent_rows, children] = 5 + 0.7 * torch.randn(len(parent_rows))
    return magnitudes @ FEATURES


def encode_with_directions(directions, x):
    """Return an SAE with these decoder rows, its least-squares codes of `x`, their statistics and the parent table."""
    model = Pursuit(FEATURES.shape[1], len(directions), l0=2).requires_grad_(False)
    model.w_dec.copy_(normalize(torch.stack(directions), dim=1))
    z = x @ torch.linalg.pinv(model.w_dec)
    z = z.where(z > 2, 0)
    dense_codes = Codes.from_dense(z)
    codes = dense_codes.filter(dense_codes.values > 0)
    statistics = FiringStatistics(len(directions), "cpu")
    statistics.sample_count += len(x)
    statistics.firing_counts += codes.count_firings()
    statistics.squared_activation_sums += z.square().sum(dim=0)
    return model, codes, statistics, find_parents(codes, statistics.compute_firing_rates())


def run_rotate_pairs(directions, x):
    model, codes, statistics, parents = encode_with_directions(directions, x)
    changed_indices = unmerging.rotate_pairs(model, codes, parents, statistics.compute_firing_rates())
    return model.w_dec, changed_indices.tolist()


def run_split_parents(directions, x, freed_indices):
    model, _, statistics, parents = encode_with_directions(directions, x)
    excluded_mask = torch.zeros(len(directions), dtype=torch.bool)
    freed_indices = torch.tensor(freed_indices, dtype=torch.int64)
    new_indices, changed_indices = unmerging.split_parents(model, parents, statistics, freed_indices, excluded_mask)
    return model.w_dec, new_indices.tolist(), changed_indices.tolist()


def test_rotate_pairs_recovers_parent_and_child_when_one_latent_cancels_the_child():
    directions = [PARENT + CHILD_1, PARENT - CHILD_1, CHILD_2, CHILD_3, CHILD_4, UNRELATED]

    w_dec, changed_indices = run_rotate_pairs(directions, sample_activations())

    assert changed_indices == [0, 1]
    torch.testing.assert_close(w_dec, FEATURES, atol=1e-4, rtol=0)


@pytest.mark.parametrize("child_probabilities", [(1, 1, 1, 1), (9, 1, 1, 1)])
def test_rotate_pairs_keeps_true_features_even_if_one_child_dominates(child_probabilities):
    w_dec, changed_indices = run_rotate_pairs(list(FEATURES), sample_activations(child_probabilities))

    assert changed_indices == []
    assert torch.equal(w_dec, FEATURES)


MERGED_DIRECTIONS = [
    PARENT + CHILD_1,
    UNRELATED,
    *(child + (PARENT - CHILD_1) / 2 for child in (CHILD_2, CHILD_3, CHILD_4)),
]


def test_split_parents_gives_the_merged_child_a_freed_latent():
    w_dec, new_indices, changed_indices = run_split_parents(MERGED_DIRECTIONS, sample_activations(), [1])

    assert new_indices == [1]
    assert changed_indices == [0, 2, 3, 4]
    mean_child = FEATURES[1:5].mean(dim=0)
    expected_rows = normalize(torch.cat([(PARENT + mean_child)[None], FEATURES[1:5] - mean_child]), dim=1)
    assert torch.linalg.vecdot(w_dec, expected_rows).min() > 0.99


def test_split_parents_changes_nothing_without_a_freed_latent():
    w_dec, new_indices, changed_indices = run_split_parents(MERGED_DIRECTIONS, sample_activations(), [])

    assert new_indices == changed_indices == []
    assert torch.equal(w_dec, normalize(torch.stack(MERGED_DIRECTIONS), dim=1))


def test_split_parents_keeps_true_features_when_a_child_has_no_latent():
    directions = [PARENT, UNRELATED, CHILD_2, CHILD_3, CHILD_4]

    w_dec, new_indices, _ = run_split_parents(directions, sample_activations(), [1])

    assert new_indices == []
    assert torch.equal(w_dec, torch.stack(directions))


def test_unmerging_changes_nothing_when_no_latent_fires():
    x = torch.zeros(10, FEATURES.shape[1])

    assert run_rotate_pairs(list(FEATURES), x)[1] == []
    assert run_split_parents(list(FEATURES), x, [1])[1:] == ([], [])
