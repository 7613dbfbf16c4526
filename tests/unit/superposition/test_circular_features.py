import math

import pytest
import torch

from sae import UserError
from sae.superposition import find_planes, mixture, planted_circle, separability
from tests.helpers.factories import make_random_sae

POINT_COUNT = 4000
ROTATION = torch.tensor([[0.8, 0.6], [-0.6, 0.8]])


@pytest.fixture
def circle():
    torch.manual_seed(0)
    angles = 2 * math.pi * torch.rand(POINT_COUNT)
    return torch.stack([angles.cos(), angles.sin()], 1)


@pytest.fixture
def square():
    torch.manual_seed(1)
    return torch.rand(POINT_COUNT, 2)


def test_separability_distinguishes_circle_from_independent_features(circle, square):
    assert separability(circle) > 1
    assert separability(square @ ROTATION) < 0.05


def test_mixture_distinguishes_circle_from_exclusive_features(circle, square):
    exclusive_points = square * torch.eye(2)[torch.arange(POINT_COUNT) % 2]
    assert mixture(circle) < 0.25
    assert mixture(exclusive_points @ ROTATION) >= 0.5


def test_mixture_rejects_three_coordinates():
    with pytest.raises(UserError, match=r"shape \[rows, 2\]"):
        mixture(torch.ones(5, 3).numpy())


def test_find_planes_returns_nothing_when_sae_has_two_latents():
    x, _ = planted_circle(500, 48, 24, 2, seed=5)
    assert find_planes(make_random_sae(48, 2), x) == []
