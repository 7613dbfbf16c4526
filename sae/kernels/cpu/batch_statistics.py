"""Normalization, firing counters and evaluation sums, each in one call where `reference` takes a dozen small ones."""

import numpy as np
import torch
from torch import Tensor

from sae.codes import Codes
from sae.kernels import reference
from sae.kernels.counters import StepCounters
from sae.kernels.cpu.jit import F32, Array, serial_kernel
from sae.kernels.cpu.vector_ops import dot
from sae.kernels.normalization import BatchNormalizer, NormalizedBatch
from sae.kernels.reconstruction import ReconstructionSums


def normalize_batch(batch: Tensor, normalizer: BatchNormalizer, outlier_count: Tensor) -> NormalizedBatch:
    """Return the finite rows of `batch`, normalized and clipped. See `reference.normalize_batch`."""
    if normalizer.input_transform is None:
        x = batch.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
        if _normalize_kernel(x, normalizer.centre, normalizer.scale, normalizer.outlier_norm.item()):
            return NormalizedBatch(x, x, None)
    return reference.normalize_batch(batch, normalizer, outlier_count)


def update_counters(counters: StepCounters, codes: Codes, squared_errors: Tensor) -> Tensor:
    """Add one batch to `counters`, and return its firing counts. See `reference.update_counters`."""
    return torch.from_numpy(_counters_kernel(codes.indices, codes.values, squared_errors, *counters))


def compute_reconstruction_sums(x: Tensor, x_hat: Tensor, centre: Tensor) -> ReconstructionSums:
    """Return the float64 sums of evaluation, for float32 rows. See `reference.compute_reconstruction_sums`."""
    return ReconstructionSums(*map(torch.from_numpy, _reconstruction_sums_kernel(x, x_hat, centre)))


@serial_kernel
def _normalize_kernel(x: Array, centre: Array, scale: Array, outlier_norm: float) -> bool:
    """Set `x = (x - centre) * scale`. Return False, with `x` incomplete, at a row that is an outlier or not finite.

    Reads   centre, scale [width]: float32
    Updates x [rows, width]: float32
    """
    for row in range(len(x)):
        values = x[row]
        for i in range(len(values)):
            values[i] = (values[i] - centre[i]) * scale[i]
        if not np.sqrt(dot(values, values)) <= outlier_norm:
            return False
    return True


@serial_kernel
def _counters_kernel(
    indices: Array,
    values: Array,
    squared_errors: Array,
    sample_count: Array,
    squared_error_sum: Array,
    firing_counts: Array,
    squared_activation_sums: Array,
    snapshot_firing_counts: Array,
    samples_since_fired: Array,
    fired_since_resampling: Array,
) -> Array:
    """Add one batch to the arrays of `StepCounters`.

    Reads   indices [nnz]: int64; values [nnz], squared_errors [rows]: float32
    Returns the batch's firing counts, [latents]: float32
    """
    batch_counts = np.zeros_like(firing_counts)
    batch_squared_sums = np.zeros_like(firing_counts)
    for entry in range(len(indices)):
        batch_counts[indices[entry]] += F32(values[entry] != 0)
        batch_squared_sums[indices[entry]] += values[entry] * values[entry]

    batch_error = F32(0)
    for row in range(len(squared_errors)):
        batch_error += squared_errors[row]
    sample_count[()] += len(squared_errors)
    squared_error_sum[()] += batch_error
    for latent in range(len(batch_counts)):
        has_fired = batch_counts[latent] > 0
        firing_counts[latent] += batch_counts[latent]
        squared_activation_sums[latent] += batch_squared_sums[latent]
        snapshot_firing_counts[latent] += batch_counts[latent]
        samples_since_fired[latent] = 0 if has_fired else samples_since_fired[latent] + len(squared_errors)
        fired_since_resampling[latent] |= has_fired
    return batch_counts


@serial_kernel
def _reconstruction_sums_kernel(x: Array, x_hat: Array, centre: Array) -> tuple[Array, Array, Array, Array]:
    """Return the float64 arrays of `ReconstructionSums`, in one pass for the mean and one for the others.

    Reads   x, x_hat [rows, width]: float32; centre [width]: float64
    """
    row_count, width = x.shape
    mean = np.zeros(width)
    for row in range(row_count):
        for i in range(width):
            mean[i] += x[row, i]
    for i in range(width):
        mean[i] /= row_count

    products = np.empty((2, 3, row_count))
    squared_deviations = np.zeros(width)
    squared_errors = np.zeros(width)
    for row in range(row_count):
        for i in range(width):
            target = np.float64(x[row, i])
            squared_deviations[i] += (target - mean[i]) ** 2
            squared_errors[i] += (target - x_hat[row, i]) ** 2
        for centring in range(2):
            squared_target_norm = squared_output_norm = dot_product = 0.0
            for i in range(width):
                target = x[row, i] - centring * centre[i]
                output = x_hat[row, i] - centring * centre[i]
                squared_target_norm += target * target
                squared_output_norm += output * output
                dot_product += target * output
            products[centring, 0, row] = squared_target_norm
            products[centring, 1, row] = squared_output_norm
            products[centring, 2, row] = dot_product
    return products, mean, squared_deviations, squared_errors
