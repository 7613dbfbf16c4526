"""Finds two-dimensional features, such as circles, among the latents of an SAE (Engels et al., 2024)."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.data.readers import to_finite_rows
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.errors import UserError
from sae.evaluation.matching import find_nearest
from sae.models import SAE
from sae.utils.chunking import apply_in_chunks, get_chunk_size

NEIGHBOR_COUNT = 3
"""Neighbors per latent in the similarity graph, including the latent itself."""
MIN_CLUSTER_LATENTS = 3
MIN_CLUSTER_ROWS = 200
MAX_CLUSTER_ROWS = 4096
MAX_PRINCIPAL_COMPONENTS = 5
MIN_RELATIVE_SINGULAR_VALUE = 0.1
ANGLE_COUNT = 100
HISTOGRAM_BINS = 10
MIXTURE_EPSILON = 0.1
CIRCLE_RADIUS = 3
CIRCLE_ROW_STRIDE = 4
CIRCLE_SEED_KEY = 0xC1C


@dataclass(frozen=True)
class Plane:
    """A two-dimensional subspace that a cluster of latents spans."""

    latents: list[int]
    separability: float
    """The result of `separability` on `points`. It is 0 for two independent features."""
    mixture: float
    """The result of `mixture` on `points`. It is at least 0.5 for two mutually exclusive features."""
    basis: Tensor = field(repr=False)
    """An orthonormal basis, [2, width]."""
    points: Tensor = field(repr=False)
    """The cluster's reconstruction in that basis, [rows, 2], on the rows where any of its latents fires."""

    @property
    def score(self) -> float:
        """Irreducibility: high if the plane is neither separable nor a mixture."""
        return self.separability * (1 - self.mixture)


def planted_circle(rows: int, width: int, features: int, active: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Generate sparse synthetic activations, and add a random point on a circle to every fourth row.

    Returns:
        The activations, [rows, width], and an orthonormal basis of the circle's plane, [2, width].
    """
    x, _ = generate_sparse_dataset(rows, width, features, active, seed)
    rng = np.random.default_rng([seed, CIRCLE_SEED_KEY])
    gaussian = torch.from_numpy(rng.standard_normal((width, 2), np.float32))
    basis = torch.linalg.qr(gaussian).Q.T
    circle_rows = x[::CIRCLE_ROW_STRIDE]
    angles = 2 * math.pi * torch.from_numpy(rng.random(len(circle_rows), np.float32))
    circle_rows += CIRCLE_RADIUS * _to_unit_vectors(angles) @ basis
    return x, basis


@torch.no_grad()
def find_planes(model: SAE, x: Any, cosine: float = 0.5, correlation: float = 0.3) -> list[Plane]:
    """Cluster the latents of `model`, and return the best plane of each cluster, by descending score.

    Latents are clustered twice: by decoder cosine, and by the correlation of their firing. A small SAE covers a circle
    with so few latents that only the correlation relates them.

    Args:
        x: [rows, width], the activations to encode.
        cosine, correlation: The similarity above which a latent is linked to its two nearest neighbors.
    """
    from scipy.sparse import csr_array

    codes = model.encode_sparse(to_finite_rows(x, "The data"))
    csr_components = tuple(tensor.cpu().numpy() for tensor in (codes.values.float(), codes.indices, codes.offsets))
    code_matrix = csr_array(csr_components, codes.shape).tocsc()
    w_dec = model.w_dec.float().cpu()
    directions = normalize(w_dec, dim=1)
    clusters = _find_clusters(*find_nearest(directions, directions, NEIGHBOR_COUNT), threshold=cosine)
    clusters |= _find_clusters(*_find_correlated_latents(code_matrix), threshold=correlation)

    planes = []
    for cluster in sorted(clusters):
        latents = list(cluster)
        cluster_codes = code_matrix[:, latents]
        row_indices = np.unique(cluster_codes.indices)[:MAX_CLUSTER_ROWS]
        if len(row_indices) < MIN_CLUSTER_ROWS:
            continue
        dense_codes = torch.from_numpy(cluster_codes.tocsr()[row_indices].toarray())
        plane = _find_best_plane(latents, dense_codes, w_dec[latents])
        if plane is not None:
            planes.append(plane)
    return sorted(planes, key=lambda plane: -plane.score)


def separability(points: Any) -> float:
    """Return the mutual information in bits of the coordinates of `points`, [rows, 2], minimized over rotations."""
    points = _centre_points(points)
    first_axes = _to_unit_vectors(torch.arange(ANGLE_COUNT) * math.pi / (2 * ANGLE_COUNT))
    second_axes = first_axes.flip(1) * first_axes.new_tensor([-1, 1])
    coordinates = torch.stack([first_axes, second_axes]) @ points.T  # [2, angles, rows]

    minimum, maximum = coordinates.aminmax(dim=2, keepdim=True)
    bins = HISTOGRAM_BINS * (coordinates - minimum) / (maximum - minimum).clamp_min(1e-20)
    bins = bins.long().clamp_(max=HISTOGRAM_BINS - 1)
    counts = torch.zeros(ANGLE_COUNT, HISTOGRAM_BINS**2)
    counts.scatter_add_(1, bins[0] * HISTOGRAM_BINS + bins[1], torch.ones_like(coordinates[0]))

    joint = counts.view(ANGLE_COUNT, HISTOGRAM_BINS, HISTOGRAM_BINS) / len(points)
    marginal_product = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True)
    mutual_information = (joint.xlogy(joint) - joint.xlogy(marginal_product)).sum((1, 2))
    return mutual_information.min().item() / math.log(2)


def mixture(points: Any) -> float:
    """Return the largest fraction of `points`, [rows, 2], that lie near one line.

    A point y is near the line `v·y + c = 0` if `|v·y + c| < MIXTURE_EPSILON × rms(v·y + c)`. The search covers
    ANGLE_COUNT lines through each point.
    """
    normals = _to_unit_vectors(torch.arange(ANGLE_COUNT) * math.pi / ANGLE_COUNT)
    projections = (normals @ _centre_points(points).T).sort().values  # [angles, rows]
    half_widths = MIXTURE_EPSILON * (projections.square().mean(1, keepdim=True) + projections.square()).sqrt()
    starts = torch.searchsorted(projections, projections - half_widths)
    ends = torch.searchsorted(projections, projections + half_widths, right=True)
    return (ends - starts).max().item() / projections.shape[1]


def _centre_points(points: Any) -> Tensor:
    points = to_finite_rows(points, "The array of points")
    if points.shape[1] != 2:
        raise UserError(f"points has {points.shape[1]} coordinates per row.", "Pass an array of shape [rows, 2].")
    return points - points.mean(0)


def _find_correlated_latents(code_matrix: Any) -> tuple[Tensor, Tensor]:
    """Find the latents whose firing correlates most with each latent's, in a SciPy sparse [rows, latents] array.

    Returns:
        The Pearson correlations and the latent indices, both [latents, NEIGHBOR_COUNT].
    """
    row_count, latent_count = code_matrix.shape
    fired = (code_matrix != 0).astype(np.float32)
    rates = torch.from_numpy(fired.sum(0)) / row_count
    deviations = (rates * (1 - rates)).sqrt().clamp_min(1e-12)

    def find_in_chunk(latents: Tensor) -> tuple[Tensor, Tensor]:
        joint_rates = torch.from_numpy((fired[:, latents.numpy()].T @ fired).toarray()) / row_count
        covariances = joint_rates - rates[latents, None] * rates
        return (covariances / (deviations[latents, None] * deviations)).topk(min(NEIGHBOR_COUNT, latent_count))

    correlations, neighbors = apply_in_chunks(find_in_chunk, get_chunk_size(rates), torch.arange(latent_count))
    return correlations, neighbors


def _find_clusters(similarities: Tensor, neighbors: Tensor, threshold: float) -> set[tuple[int, ...]]:
    """Return the connected components of the graph that links each latent to its neighbors above `threshold`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    latents, ranks = (similarities > threshold).nonzero(as_tuple=True)
    edges = (latents.numpy(), neighbors[latents, ranks].numpy())
    graph = coo_array((np.ones(len(latents)), edges), shape=(len(neighbors), len(neighbors)))
    _, labels = connected_components(graph, directed=False)
    cluster_labels = np.flatnonzero(np.bincount(labels) >= MIN_CLUSTER_LATENTS)
    return {tuple(np.flatnonzero(labels == label).tolist()) for label in cluster_labels}


def _find_best_plane(latents: list[int], dense_codes: Tensor, w_dec: Tensor) -> Plane | None:
    """Return the best plane of two consecutive principal components, or None if the cluster is one-dimensional.

    Args:
        dense_codes: [rows, cluster size].
        w_dec: [cluster size, width].
    """
    subspace = torch.linalg.qr(w_dec.T).Q
    reconstructions = dense_codes @ (w_dec @ subspace)
    _, singular_values, components = torch.linalg.svd(reconstructions - reconstructions.mean(0), full_matrices=False)
    is_significant = singular_values > MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    components = components[is_significant][:MAX_PRINCIPAL_COMPONENTS]

    best_plane = None
    for index in range(len(components) - 1):
        axes = components[index : index + 2]
        points = reconstructions @ axes.T
        plane = Plane(latents, separability(points), mixture(points), axes @ subspace.T, points)
        if best_plane is None or plane.score >= best_plane.score:
            best_plane = plane
    return best_plane


def _to_unit_vectors(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], 1)
