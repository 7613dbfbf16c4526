"""The generative model of a `World`, in the form that the CPU and GPU samplers read.

Each row is sampled as follows:

    factors ~ N(0, I)
    score_i = factors @ loadings[:, i] + offsets[i]
    feature i fires with probability Phi(score_i), provided that it has no parent or its parent is active
    value_i = max(0, N(magnitude_means[i], magnitude_stds[i]^2))
    row = bias + sum_i value_i * directions[i] + N(0, noise_std^2 I)

The random numbers are counter-based: each is a SplitMix64 hash of (key, row index, draw type, draw index). Rows can
therefore be generated in any order and on any device.
"""

from typing import NamedTuple

import numpy as np

# The draw types. Their values determine every generated row.
FACTOR_DRAW = 1
FIRING_DRAW = 2
SIBLING_DRAW = 3
MAGNITUDE_DRAW = 4
NOISE_DRAW = 5

SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_MULTIPLIER_1 = 0xBF58476D1CE4E5B9
SPLITMIX_MULTIPLIER_2 = 0x94D049BB133111EB


class SamplerParameters(NamedTuple):
    """The arrays and options that define the distribution of rows.

    `loadings` and `offsets` are in *score order*: the parentless features first, so that their scores are contiguous.
    """

    directions: np.ndarray
    """Unit-norm feature directions, [features, width]."""
    bias: np.ndarray
    """[width]."""
    noise_std: float
    parentless_features: np.ndarray
    """The indices of the features that have no parent, ascending."""
    score_indices: np.ndarray
    """The position of each feature in score order, [features]."""
    loadings: np.ndarray
    """[factors, features], in score order."""
    offsets: np.ndarray
    """[features], in score order."""
    first_children: np.ndarray
    """The first of each feature's `branching` consecutive children, or 0 if it has none, [features]."""
    branching: int
    exclusive: bool
    """Whether only one of the siblings that fire is kept, chosen uniformly."""
    scaled: bool
    """Whether a child's value is multiplied by its parent's value over the parent's mean magnitude."""
    magnitude_means: np.ndarray
    """[features]."""
    magnitude_stds: np.ndarray
    """[features]."""
    key: np.uint64
    """The seed of the counter-based generator."""
