"""A small in-memory dataset with a planted dictionary, for the demo, benchmarks and tests."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

SEED_SALT = 0xFEA7
"""Separates this random stream from an SAE's, which would otherwise be initialized to the true features."""
RATE_OFFSET_DIVISOR = 16


def generate_sparse_dataset(
    row_count: int, width: int, feature_count: int, active_count: int, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Generate rows that are sparse combinations of random unit-norm features.

    Each row sums `active_count` features, drawn with replacement, with magnitudes uniform on [1, 2). Feature i is
    drawn with probability proportional to `1 / (i + feature_count / RATE_OFFSET_DIVISOR)`.

    Returns:
        activations: [row_count, width].
        directions: [feature_count, width].
    """
    rng = np.random.default_rng([seed, SEED_SALT])
    directions = normalize(torch.from_numpy(rng.standard_normal((feature_count, width), np.float32)), dim=1)
    rates = 1 / (np.arange(feature_count) + feature_count / RATE_OFFSET_DIVISOR)
    feature_indices = torch.from_numpy(rng.choice(feature_count, (row_count, active_count), p=rates / rates.sum()))
    magnitudes = torch.from_numpy(1 + rng.random((row_count, active_count), np.float32))
    activations = embedding_bag(feature_indices, directions, per_sample_weights=magnitudes, mode="sum")
    return activations, directions
