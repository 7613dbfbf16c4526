"""Robust statistics of one site's activations: its mean, its massive dimensions and its attention-sink rows.

Training and evaluation both use these definitions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.utils.tensors import compute_min_max

REFERENCE_QUANTILE = 0.9
"""The reference distance is this quantile of the ordinary rows' distances from the median row."""
OUTLIER_NORM_RATIO = 5.0
"""A row is an outlier, such as an attention sink, if its distance exceeds this multiple of the reference distance."""
MAX_OUTLIER_FRACTION = 0.4
"""A larger group of rows is part of the ordinary data, however distant it is."""
MIN_SINK_ALIGNMENT = 0.7
"""More than a tenth of the rows are outliers only if the mean of their unit vectors has at least this norm."""
MIN_SHIFTED_RUN_LENGTH = 32
"""This many consecutive distant rows are a shift of the distribution, and not outliers."""
MEDIAN_SAMPLE_ROWS = 512
TAIL_QUANTILE = 0.999
COMPACT_NORM_RATIO = 3.5
"""Rows within this multiple of their median distance from the mean are well short of `OUTLIER_NORM_RATIO`."""
MAX_INNER_MEAN_SHIFT = 0.5
"""That holds only if the mean of the nearer half of the rows is within this multiple of the same distance."""
FLOAT64_CHUNK_ELEMENTS = 2**17
"""Rows are converted to float64 in chunks of this size, which stay in the CPU's cache."""

TYPICAL_COLUMN_QUANTILE = 0.75
LARGE_VARIANCE_RATIO = 4.0
"""A column is large if its variance exceeds this multiple of the `TYPICAL_COLUMN_QUANTILE` of all variances."""
MAX_EXCESS_VARIANCE = 0.2
"""The variance that large columns may keep beyond that limit, together, as a fraction of all variance within it."""


class SiteStatistics(NamedTuple):
    """The statistics of a site's ordinary rows. Norms and distances are those of `row * column_gains`."""

    centre: Tensor
    """[width]. The mean."""
    column_gains: Tensor
    """[width]. Below 1 for the massive dimensions, and 1 for all others."""
    mean_squared_norm: float
    """About `centre`."""
    reference_distance: float
    tail_distance: float
    """The `TAIL_QUANTILE` of the distances from the median row, and at least `reference_distance`."""
    outlier_mask: Tensor
    """[rows], bool."""


class SiteOutliers(NamedTuple):
    """The part of `SiteStatistics` that identifies the outliers."""

    deviations: Tensor
    """[rows, width]. `(row - median row) * column_gains`."""
    column_gains: Tensor
    reference_distance: float
    outlier_mask: Tensor


def estimate_site_statistics(rows: Tensor, column_gains: Tensor | None = None) -> SiteStatistics | None:
    """Estimate the statistics of a site, or return None if no two rows differ.

    Args:
        rows: [rows, width], finite, in the order of the data if it has one.
        column_gains: [width]. If given, they are not estimated.
    """
    outliers = find_site_outliers(rows, column_gains)
    if outliers is None:
        return None
    deviations, column_gains, reference_distance, outlier_mask = outliers
    centre = _compute_column_means(_drop_rows(rows, outlier_mask)).to(rows.dtype)
    mean_squared_norm = compute_column_variances(_drop_rows(deviations, outlier_mask)).sum().item()
    inlier_distances = _compute_row_norms(deviations)[~outlier_mask]
    tail_distance = max(reference_distance, _compute_quantile(inlier_distances[inlier_distances > 0], TAIL_QUANTILE))
    return SiteStatistics(centre, column_gains, mean_squared_norm, reference_distance, tail_distance, outlier_mask)


def may_have_outliers(rows: Tensor) -> bool:
    """Return False if `rows`, [rows, width], have no massive dimension and no distant row. This test is cheap."""
    deviations = rows - rows.mean(dim=0)
    distances = deviations.norm(dim=1)
    median_distance = _compute_quantile(distances, 0.5)
    if not distances.max() < COMPACT_NORM_RATIO * median_distance:
        return True
    # Many distant rows pull the mean away from the ordinary ones, which are then all on one side of it.
    inner_mask = (distances <= median_distance).to(rows.dtype)
    if not (inner_mask @ deviations).norm() < MAX_INNER_MEAN_SHIFT * median_distance * inner_mask.sum():
        return True
    variances = deviations.square_().sum(dim=0)
    return bool(variances.max() > LARGE_VARIANCE_RATIO * _compute_quantile(variances, TYPICAL_COLUMN_QUANTILE))


def find_site_outliers(rows: Tensor, column_gains: Tensor | None = None) -> SiteOutliers | None:
    """Like `estimate_site_statistics`, without the passes over `rows` that evaluation does not need."""
    if len(rows) == 0:
        return None
    # A random sample, because a strided one could hold only position 0.
    sample_indices = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:MEDIAN_SAMPLE_ROWS]
    deviations = rows - _compute_column_medians(rows[sample_indices])
    if not compute_min_max(deviations).any():
        return None

    if column_gains is None:
        # Massive dimensions can hide sink rows, and sink rows inflate variances, so the first gains use medians.
        median_deviations = _compute_column_medians(deviations[sample_indices].abs())
        first_gains = compute_column_gains(median_deviations.double().square())
        scaled_deviations = deviations if (first_gains == 1).all() else deviations * first_gains
        reference_distance, outlier_mask = _find_outliers(scaled_deviations)
        column_gains = compute_column_gains(compute_column_variances(_drop_rows(deviations, outlier_mask)))
        if torch.equal(column_gains, first_gains):
            return SiteOutliers(scaled_deviations, column_gains, reference_distance, outlier_mask)

    deviations *= column_gains
    return SiteOutliers(deviations, column_gains, *_find_outliers(deviations))


def compute_column_variances(rows: Tensor) -> Tensor:
    """Return the variance of each column of `rows`, [rows, width], in float64."""
    mean = _compute_column_means(rows)
    return torch.stack([(chunk - mean).square_().sum(dim=0) for chunk in _iterate_float64(rows)]).sum(dim=0) / len(rows)


def compute_large_variance_limit(variances: Tensor) -> float:
    """Return the variance above which a column is large. Constant columns are ignored."""
    positive_variances = variances[variances > 0]
    if len(positive_variances) == 0:
        return 0.0
    return LARGE_VARIANCE_RATIO * positive_variances.quantile(TYPICAL_COLUMN_QUANTILE, interpolation="lower").item()


def compute_column_gains(variances: Tensor) -> Tensor:
    """Return the factor, float32, by which each column is scaled so that massive dimensions do not dominate the loss.

    The gain of column j is `min(1, sqrt(cap / v_j))`. With `limit` from `compute_large_variance_limit`, `cap` solves

        sum_j min(v_j, cap) = (1 + MAX_EXCESS_VARIANCE) * sum_j min(v_j, limit)

    If the variances already sum to less, all gains are 1, and the loss is the plain squared error.
    """
    budget = (1 + MAX_EXCESS_VARIANCE) * variances.clamp_max(compute_large_variance_limit(variances)).sum()
    if variances.sum() <= budget:
        return torch.ones_like(variances, dtype=torch.float32)
    # Candidate i is the cap if all but the i smallest columns are capped. Every wrong count underestimates it.
    ascending = variances.sort().values
    uncapped_sums = torch.cat([ascending.new_zeros(1), ascending[:-1].cumsum(dim=0)])
    capped_counts = torch.arange(len(ascending), 0, -1, device=variances.device)
    cap = ((budget - uncapped_sums) / capped_counts).max()
    return (cap / variances).clamp_max(1).sqrt().float()


def _find_outliers(deviations: Tensor) -> tuple[float, Tensor]:
    """Return the reference distance and the outlier mask, given each row's deviation from the median row."""
    distances = _compute_row_norms(deviations)
    # Rows equal to the median, which are the majority in a very sparse toy model, carry no information on the scale.
    positive_distances = distances[distances > 0]

    # Start from the rows that must be ordinary, and add the others that are in range, until a gap is reached.
    reference_distance = 0.0
    next_distance = _compute_quantile(positive_distances, REFERENCE_QUANTILE * (1 - MAX_OUTLIER_FRACTION))
    while next_distance > reference_distance:
        reference_distance = next_distance
        inlier_distances = positive_distances[positive_distances <= OUTLIER_NORM_RATIO * reference_distance]
        next_distance = _compute_quantile(inlier_distances, REFERENCE_QUANTILE)

    # Sinks share a direction. Many distant rows in different directions are the signal of sparse data with noise.
    distant_mask = distances > OUTLIER_NORM_RATIO * reference_distance
    is_too_large = distant_mask.sum() > MAX_OUTLIER_FRACTION * len(positive_distances)
    if is_too_large or normalize(deviations[distant_mask], dim=1).mean(dim=0).norm() < MIN_SINK_ALIGNMENT:
        reference_distance = _compute_quantile(positive_distances, REFERENCE_QUANTILE)
        distant_mask = distances > OUTLIER_NORM_RATIO * reference_distance

    shifted_distances = distances[_find_long_runs(distant_mask)]
    if len(shifted_distances) > 0:
        reference_distance = shifted_distances.median().item()
    return reference_distance, distances > OUTLIER_NORM_RATIO * reference_distance


def _iterate_float64(rows: Tensor) -> Iterator[Tensor]:
    """Yield `rows` in float64: in chunks on the CPU, and at once on an accelerator."""
    chunk_size = max(1, FLOAT64_CHUNK_ELEMENTS // rows.shape[1] if rows.is_cpu else len(rows))
    return (chunk.double() for chunk in rows.split(chunk_size))


def _compute_column_means(rows: Tensor) -> Tensor:
    return torch.stack([chunk.sum(dim=0) for chunk in _iterate_float64(rows)]).sum(dim=0) / len(rows)


def _compute_row_norms(rows: Tensor) -> Tensor:
    return torch.cat([chunk.norm(dim=1) for chunk in _iterate_float64(rows)])


def _drop_rows(rows: Tensor, mask: Tensor) -> Tensor:
    """Return `rows[~mask]`, without a copy if that is all of them."""
    return rows[~mask] if mask.any() else rows


def _find_long_runs(mask: Tensor) -> Tensor:
    """Return which elements of `mask` are in a run of at least `MIN_SHIFTED_RUN_LENGTH` true values."""
    run_values, run_lengths = mask.unique_consecutive(return_counts=True)
    return (run_values & (run_lengths >= MIN_SHIFTED_RUN_LENGTH)).repeat_interleave(run_lengths)


def _compute_quantile(values: Tensor, fraction: float) -> float:
    """Return `values.quantile(fraction, interpolation="lower")`, by selection instead of sorting."""
    return values.kthvalue(1 + int(fraction * (len(values) - 1))).values.item()


def _compute_column_medians(rows: Tensor) -> Tensor:
    """Return `rows.median(dim=0).values`. NumPy's vectorized sort is several times faster on the CPU."""
    if not rows.is_cpu:
        return rows.median(dim=0).values
    sorted_columns = np.sort(rows.T.contiguous().numpy(force=True), axis=1)
    return torch.from_numpy(sorted_columns[:, (len(rows) - 1) // 2].copy())
