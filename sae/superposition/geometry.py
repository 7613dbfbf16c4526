"""The geometry of a set of feature directions. `weights` is an SAE, a toy model or a [features, width] array."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.data.readers import to_finite_rows
from sae.data.synthetic.toy_model import Toy
from sae.errors import UserError
from sae.models import SAE
from sae.utils.chunking import apply_in_chunks, get_chunk_size

Weights = Any


class Polytope(NamedTuple):
    """An arrangement of features, each of which has dimensionality `dimension_count / feature_count`."""

    dimension_count: int
    feature_count: int
    min_cosine: float


POLYTOPES = {
    "own dimension": Polytope(1, 1, 0.0),
    "tetrahedron": Polytope(3, 4, -1 / 3),
    "triangle": Polytope(2, 3, -1 / 2),
    "antipodal pair": Polytope(1, 2, -1.0),
    "pentagon": Polytope(2, 5, -0.81),
    "square antiprism": Polytope(3, 8, -0.79),
}
MIN_FEATURE_NORM = 0.5
"""A feature with a smaller norm counts as dropped. Except in a toy model, this is relative to the largest norm."""
MIN_GROUP_OVERLAP = 0.15
"""Two features with a larger absolute cosine belong to the same group."""
MAX_GROUP_SUM_NORM = 0.5
"""The unit vectors of a polytope sum to zero, within this norm."""
DIMENSIONALITY_TOLERANCE = 0.03
COSINE_TOLERANCE = 0.1


def get_feature_vectors(weights: Weights) -> Tensor:
    """Return the unnormalized feature vectors, [features, width]."""
    if isinstance(weights, SAE):
        return weights.w_dec.detach().float().cpu()
    if isinstance(weights, Toy):
        return weights.W.T
    return to_finite_rows(weights, "The array of weights")


def gram(weights: Weights) -> Tensor:
    """Return the dot products of all pairs of features, [features, features]."""
    vectors = get_feature_vectors(weights)
    return vectors @ vectors.T


def dimensionality(weights: Weights) -> Tensor:
    """Return `‖Wᵢ‖² / Σⱼ(Ŵᵢ·Wⱼ)²`, [features]: the fraction of a dimension per feature. The sum is at most `width`."""
    vectors = get_feature_vectors(weights).double()
    directions = normalize(vectors, dim=1)
    squared_projections = torch.linalg.vecdot(directions @ (vectors.T @ vectors), directions)
    return (vectors.square().sum(1) / squared_projections).nan_to_num(0).float()


def dimensions_per_feature(weights: Weights) -> float:
    """Return `width / ‖W‖²`, with the Frobenius norm."""
    vectors = get_feature_vectors(weights)
    return (vectors.shape[1] / vectors.square().sum()).item()


def polytopes(weights: Weights) -> dict[str, int]:
    """Count the features in each of POLYTOPES, in `other` arrangements, and `dropped`. Zero counts are omitted."""
    vectors = get_feature_vectors(weights)
    norms = vectors.norm(dim=1)
    reference_norm = 1 if isinstance(weights, Toy) else norms.max()
    represented_mask = norms > MIN_FEATURE_NORM * reference_norm
    represented_count = int(represented_mask.sum())

    counts = {}
    if represented_count:
        directions = normalize(vectors[represented_mask], dim=1)
        counts = _count_polytope_features(directions, dimensionality(vectors)[represented_mask])
    counts["other"] = represented_count - sum(counts.values())
    counts["dropped"] = len(vectors) - represented_count
    return {name: count for name, count in counts.items() if count}


def _count_polytope_features(directions: Tensor, dimensionalities: Tensor) -> dict[str, int]:
    """Count the features in groups that match a polytope and overlap no other feature."""

    def find_groups(chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cosines = chunk @ directions.T
        group_mask = cosines.abs() > MIN_GROUP_OVERLAP
        # A group's id is the index of its first feature.
        return group_mask.sum(1), group_mask.byte().argmax(1), cosines.amin(1)

    group_sizes, group_ids, min_cosines = apply_in_chunks(find_groups, get_chunk_size(directions), directions)
    # Dimensionality ignores signs, so it cannot distinguish a polytope from one with some vertices negated.
    group_sums = torch.zeros_like(directions).index_add_(0, group_ids, directions)
    is_balanced = group_sums.norm(dim=1)[group_ids] < MAX_GROUP_SUM_NORM

    counts = {}
    for name, (dimension_count, feature_count, min_cosine) in POLYTOPES.items():
        matches = group_sizes == feature_count
        matches &= (dimensionalities - dimension_count / feature_count).abs() <= DIMENSIONALITY_TOLERANCE
        if feature_count > 1:
            matches &= is_balanced & ((min_cosines - min_cosine).abs() < COSINE_TOLERANCE)
        complete_group_count = int((group_ids[matches].bincount() == feature_count).sum())
        counts[name] = feature_count * complete_group_count
    return counts


def readout(weights: Weights, x: Any) -> tuple[Tensor, Tensor]:
    """Split `WᵀWx` into each feature's own signal and the interference from the other features.

    `x` and both results are [..., features].
    """
    vectors = get_feature_vectors(weights)
    x = torch.as_tensor(x).to(vectors)
    if x.shape[-1:] != (len(vectors),):
        raise UserError(f"x has shape {tuple(x.shape)}.", f"Pass one value for each of {len(vectors)} features.")
    signal = vectors.square().sum(1) * x
    interference = x @ vectors @ vectors.T - signal
    return signal, interference


def overlaps(weights: Weights, tolerance: float = 0.1) -> dict[str, float]:
    """Summarize the absolute cosines between distinct features.

    Returns:
        overlap_spread: Their root mean square.
        overlap_chance: The fraction above `tolerance`.
        nearest_overlap: The mean over features of each feature's largest.
        largest_overlap: The maximum.
    """
    directions = normalize(get_feature_vectors(weights), dim=1)
    feature_count = len(directions)

    def summarize_chunk(chunk: Tensor, chunk_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cosines = (chunk @ directions.T).abs_()
        cosines.scatter_(1, chunk_indices[:, None], 0)
        return cosines.square().sum(1), (cosines > tolerance).count_nonzero(1), cosines.amax(1)

    indices = torch.arange(feature_count, device=directions.device)
    squared_sums, exceeding_counts, max_cosines = apply_in_chunks(
        summarize_chunk, get_chunk_size(directions), directions, indices
    )
    pair_count = max(1, feature_count * (feature_count - 1))
    return {
        "overlap_spread": (squared_sums.sum().item() / pair_count) ** 0.5,
        "overlap_chance": exceeding_counts.sum().item() / pair_count,
        "nearest_overlap": max_cosines.mean().item(),
        "largest_overlap": max_cosines.max().item(),
    }


def basis_alignment(weights: Weights) -> float:
    """Return the fraction of `‖W‖²` in each feature's largest coordinate. It is 1 if each feature uses one neuron."""
    squares = get_feature_vectors(weights).square()
    return (squares.amax(1).sum() / squares.sum()).item()
