"""The reconstruction metrics of one batch, for the "train" and "validation" log records."""

import torch
from torch import Tensor

from sae.data.normalizer import Normalizer
from sae.utils.explained_variance import compute_explained_variance, compute_explained_variance_per_dimension


def compute_batch_metrics(
    x: Tensor, residual: Tensor, normalizer: Normalizer | None, outlier_mask: Tensor | None = None
) -> dict[str, Tensor]:
    """Return explained variance and shrinkage as evaluation defines them: in raw units, on the ordinary samples.

    The results are scalar tensors, and nothing synchronizes with the device.

    Args:
        x: [batch, d_out]. The normalized targets.
        residual: [batch, d_out]. `x_hat - x`.
        normalizer: The normalizer of `x`, or None if `x` is in raw units.
        outlier_mask: [batch], bool. The samples to exclude.
    """
    ordinary_mask = x.new_ones(len(x), 1)
    if outlier_mask is not None:
        ordinary_mask = ordinary_mask * ~outlier_mask[:, None]
        x = x * ordinary_mask
        residual = residual * ordinary_mask

    # Only these sums over the samples read the whole batch. Each is [d_out].
    ordinary_count = ordinary_mask.sum()
    x_sums = x.sum(dim=0)
    residual_sums = residual.sum(dim=0)
    # One sample has no variance about its own mean, so the normalizer's centre takes its place.
    mean = torch.where(ordinary_count > 1, x_sums / ordinary_count, 0)
    squared_deviations = torch.addcmul(x, ordinary_mask, mean, value=-1).square_().sum(dim=0)
    squared_errors = residual.square().sum(dim=0)
    cross_products = (x * residual).sum(dim=0)

    centre = x.new_zeros(1)
    weights = x.new_ones(())
    if normalizer is not None:
        _, raw_centre = normalizer.layout.split(normalizer.centre)
        _, scale = normalizer.layout.split(normalizer.scale)
        centre = raw_centre * scale
        # Raw units up to a common factor, which the ratios ignore and which keeps the squares within float32.
        weights = (normalizer.scales[0] / scale).square()

    # Shrinkage is |y + residual|^2 / ((y + residual) . y), summed over the samples, for y = x + offset.
    offsets = torch.stack([centre, torch.zeros_like(centre)])
    squared_norms = squared_deviations + ordinary_count * (mean + offsets).square()
    squared_norms += 2 * offsets * (x_sums - ordinary_count * mean)
    products = cross_products + offsets * residual_sums
    numerators = (weights * (squared_norms + 2 * products + squared_errors)).sum(dim=1)
    denominators = (weights * (squared_norms + products)).sum(dim=1)
    shrinkage, centred_shrinkage = (numerators / denominators).nan_to_num(nan=1, posinf=1, neginf=1)

    raw_sums = (weights * squared_errors, weights * squared_deviations)
    return {
        "explained_variance": compute_explained_variance(*raw_sums).nan_to_num(0, 0, 0),
        "explained_variance_per_dimension": compute_explained_variance_per_dimension(*raw_sums).nan_to_num(0, 0, 0),
        "shrinkage": shrinkage,
        "shrinkage_centred": centred_shrinkage,
    }
