"""Decomposition of a decoder direction into a sum of a few features."""

import math

import torch
from torch import Tensor

from sae.evaluation.matching import find_nearest
from sae.utils.chunking import get_chunk_size

MATCH_COSINE = 0.9
"""At or above this cosine, a direction is considered equal to a feature, or to a sum of features."""
PARTIAL_MATCH_COSINE = 0.7
"""At this cosine, a feature accounts for half of a direction's squared norm."""
MAX_COMPONENTS = 4
MIN_COMPONENT_WEIGHT = 0.25


def decompose_directions(features: Tensor, directions: Tensor) -> list[list[int]]:
    """Express each direction as a sum of a few features, by orthogonal matching pursuit.

    A decomposition is accepted if it has at most `MAX_COMPONENTS` features, every least-squares weight is at least
    `MIN_COMPONENT_WEIGHT`, and the fit has a cosine of at least `MATCH_COSINE` with the direction.

    Args:
        features: Unit vectors, [feature_count, width].
        directions: Unit vectors, [direction_count, width].

    Returns:
        For each direction, the feature indices of its longest accepted decomposition, or an empty list.
    """
    feature_count, width = features.shape
    # In few dimensions, several random features fit any direction, so a long decomposition would not be evidence.
    significant_components = 1 + int(width / (3 * math.log(feature_count + 1)))
    max_components = min(MAX_COMPONENTS, feature_count, significant_components)

    components: list[list[int]] = []
    for chunk in directions.split(get_chunk_size(features)):
        components.extend(_decompose_chunk(features, chunk, max_components))
    return components


def _decompose_chunk(features: Tensor, directions: Tensor, max_components: int) -> list[list[int]]:
    components: list[list[int]] = [[] for _ in range(len(directions))]
    active_indices = torch.arange(len(directions))
    residuals = directions
    selected = torch.zeros(len(directions), 0, dtype=torch.int64)  # [active, components so far]
    for _ in range(max_components):
        _, next_features = find_nearest(residuals, features)
        is_new_feature = (selected != next_features).all(dim=1)
        selected = torch.cat([selected, next_features], dim=1)

        basis = features[selected].cpu()  # [active, components, width]
        targets = directions[active_indices].cpu()  # [active, width]
        weights = torch.linalg.pinv(basis @ basis.mT, hermitian=True) @ (basis @ targets[:, :, None])
        projections = (weights * basis).sum(dim=1)

        is_valid = is_new_feature & (weights[:, :, 0] >= MIN_COMPONENT_WEIGHT).all(dim=1)
        # The norm of a unit vector's projection equals the cosine between the two.
        is_accepted = is_valid & (projections.norm(dim=1) >= MATCH_COSINE)
        accepted_indices = active_indices[is_accepted].tolist()
        for index, feature_indices in zip(accepted_indices, selected[is_accepted].tolist(), strict=True):
            components[index] = feature_indices

        active_indices = active_indices[is_valid]
        if len(active_indices) == 0:
            break
        selected = selected[is_valid]
        residuals = (targets - projections)[is_valid].to(features)
    return components
