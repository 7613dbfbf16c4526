import pytest
import torch
from torch.nn.functional import normalize

from sae.training import recycling
from sae.training.firing_statistics import FiringStatistics
from sae.training.step import FusedStep
from tests.helpers.factories import LAYOUTS, make_random_sae

WIDTH = 200
BASIS = torch.eye(WIDTH)


def make_statistics(firing_counts, squared_activation_sums=None):
    statistics = FiringStatistics(len(firing_counts), "cpu")
    statistics.sample_count += 1000
    statistics.firing_counts += torch.tensor(firing_counts)
    statistics.squared_activation_sums += torch.tensor(squared_activation_sums or firing_counts)
    return statistics


def make_sae_with_directions(directions):
    model = make_random_sae(WIDTH, len(directions))
    model.w_dec.data = normalize(torch.stack(directions), dim=1)
    model.w_enc.data = model.w_dec.data.clone()
    return model


def test_find_duplicates_marks_less_frequent_latent():
    model = make_sae_with_directions(
        [BASIS[0], BASIS[0] + 0.2 * BASIS[9], BASIS[1], BASIS[1], BASIS[2], BASIS[2] + BASIS[3]]
    )
    neighbors = recycling.find_decoder_neighbors(FusedStep(model))

    duplicate_mask = recycling.find_duplicates(neighbors, make_statistics([5, 9, 4, 4, 1, 9]))

    assert duplicate_mask.tolist() == [True, False, True, False, False, False]


def test_find_duplicates_ignores_transcoder_latents_when_encoder_rows_differ():
    layout, _ = LAYOUTS["transcoder"]
    model = make_random_sae(layout, 3)
    model.w_dec.data[:] = model.w_dec.data[0].clone()
    model.w_enc.data[2] = model.w_enc.data[1]
    neighbors = recycling.find_decoder_neighbors(FusedStep(model))

    duplicate_mask = recycling.find_duplicates(neighbors, make_statistics([1, 2, 3]))

    assert duplicate_mask.tolist() == [False, True, False]


def test_find_weakest_latents_keeps_rare_strong_latent():
    statistics = make_statistics([2, 100, 100], squared_activation_sums=[50, 60, 2500])

    assert recycling.find_weakest_latents(statistics, 1).tolist() == [1]


@pytest.mark.parametrize("firing_count, expected_rate", [(50, 0.2), (600, recycling.MAX_PARENT_FIRING_RATE)])
def test_initialize_parents_moves_shared_direction_to_parent(firing_count, expected_rate):
    model = make_sae_with_directions([*(BASIS[0] + BASIS[1:5]), BASIS[5], BASIS[6], BASIS[7] + BASIS[8], BASIS[7]])
    neighbors = recycling.find_decoder_neighbors(FusedStep(model))
    statistics = make_statistics([firing_count] * 8)
    freed_mask = torch.arange(8) == 5
    clusters = recycling.find_clusters(neighbors, statistics, freed_mask, related_mask=neighbors.indices >= 6)
    assert sorted(clusters.member_indices.tolist()) == [0, 1, 2, 3]
    x = torch.randn(2000, WIDTH)

    recycling.initialize_parents(model, torch.tensor([5]), clusters, statistics.compute_firing_rates(), x)

    w_dec = model.w_dec.detach()
    assert w_dec[5, 0] > 0.85
    assert w_dec[:4, 1:5].diagonal().min() > 0.85
    assert (w_dec[:4] @ w_dec[5]).abs().max() < 1e-5
    assert (model.encode(x)[:, 5] > 0).float().mean() == pytest.approx(expected_rate, abs=0.01)
